"""Writes the next version of a model into a repository."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from servecore import artifacts
from servecore.errors import InvalidConfig, InvalidRequest
from servecore.models.config import CONFIG_NAME, format_config, parse_config, read_config

WEIGHTS_NAME = "model.safetensors"

StrPath = str | os.PathLike[str]
Plan = dict[PurePosixPath, Path | bytes]  # each file of a version, and what goes in it

_WEIGHTS = PurePosixPath(WEIGHTS_NAME)
_NAME_MAX = 255


def publish(
    repository: StrPath,
    name: str,
    tensors: Mapping[str, Any],
    *,
    files: Mapping[str, StrPath | bytes] | None = None,
    config: Mapping[str, Any] | StrPath | None = None,
    keep: int | None = None,
) -> int:
    """Write a model's next version, which appears whole or not at all, and return its number.

    `tensors`, from NumPy or PyTorch, go in model.safetensors. `files` maps a name within the
    version to a file, a folder or bytes. `config` is a dict, text or a Path, and replaces the
    model's config.pbtxt. `keep` prunes published versions down to that many, counting this one.
    """
    artifacts.check_name(name)
    if keep is not None and (type(keep) is not int or keep < 1):
        raise InvalidRequest(f"keep must be None or an int of at least 1, not {keep!r}")
    checked_config = None if config is None else _check_config(config, name)
    arrays = artifacts.to_arrays(tensors)
    plan = _plan({} if files is None else files, has_tensors=bool(arrays))

    model = Path(repository, name).absolute()
    with artifacts.staging(model) as stage:
        folder = stage / "version"
        folder.mkdir()
        if _WEIGHTS not in plan:
            artifacts.save_arrays(arrays, folder / WEIGHTS_NAME)
        _write_files(plan, folder)
        artifacts.seal(folder)
        with artifacts.locked(model):
            if checked_config is not None:  # First, so that no reader sees the version without it.
                _replace_config(checked_config, model, stage)
            version = artifacts.commit(folder, model)
            if keep is not None:
                try:
                    artifacts.prune(model, keep, stage)
                except OSError as error:
                    error.add_note(f"Version {version} was published. Only pruning failed.")
                    raise
    return version


def _check_config(config: Mapping[str, Any] | StrPath, name: str) -> dict[str, Any]:
    if isinstance(config, str) and config.endswith(".pbtxt") and "\n" not in config:
        raise InvalidConfig(f"a str is taken as a config's text. Pass pathlib.Path({config!r}).")
    checked = read_config(config) if isinstance(config, os.PathLike) else parse_config(config)
    if checked.get("name", name) != name:
        raise InvalidConfig(f"the config is for {checked['name']!r}, but the model is {name!r}")
    return checked


def _replace_config(config: dict[str, Any], model: Path, stage: Path) -> None:
    # A new file would reload every version. One that is absent or broken is replaced.
    with contextlib.suppress(InvalidConfig):
        if read_config(model) == config:
            return
    (stage / CONFIG_NAME).write_text(format_config(config), encoding="utf-8")
    artifacts.sync(stage / CONFIG_NAME)
    (stage / CONFIG_NAME).replace(model / CONFIG_NAME)
    artifacts.sync(model)


def _plan(files: Mapping[str, StrPath | bytes], *, has_tensors: bool) -> Plan:
    """List every file to be written, so that a mistake is found before anything is."""
    if not isinstance(files, Mapping):
        raise InvalidRequest(
            f"files must map names to paths or bytes, not be {type(files).__name__}"
        )
    plan: Plan = {}
    for name, source in files.items():
        if not (found := list(_expand(_check_target(name), source))):
            raise InvalidRequest(f"files: {name} is to come from {source!r}, which holds no files")
        for target, content in found:
            if target in plan:
                raise InvalidRequest(f"files gives {target} twice")
            plan[target] = content
    for target in plan:
        if not target.parts:
            raise InvalidRequest("files['.'] must be a folder")
        top = target.parts[0]
        own_weights = target == _WEIGHTS and not has_tensors
        if top in (artifacts.MANIFEST_NAME, WEIGHTS_NAME) and not own_weights:
            raise InvalidRequest(f"files cannot hold {top}, which publish writes")
        if clash := next((folder for folder in target.parents if folder in plan), None):
            raise InvalidRequest(f"files gives {clash} as a file, and as the folder of {target}")
    return plan


def _check_target(name: object) -> PurePosixPath:
    if not isinstance(name, str | os.PathLike) or name == "":
        raise InvalidRequest(f"files: {name!r} is not a file's name")
    target = PurePosixPath(name)
    if target.is_absolute() or ".." in target.parts:
        raise InvalidRequest(f"files: {name!r} must be relative, and stay in the version's folder")
    if any("\0" in part or len(os.fsencode(part)) > _NAME_MAX for part in target.parts):
        raise InvalidRequest(f"files: {name!r} has a NUL, or is too long for a file's name")
    if artifacts.BYTECODE in target.parts:
        raise InvalidRequest(f"files: {name!r} is refused, because manifests leave out bytecode")
    return target


def _expand(target: PurePosixPath, source: object) -> Iterator[tuple[PurePosixPath, Path | bytes]]:
    """Yield the files that one source stands for. Links are followed, so a version has none."""
    if isinstance(source, bytes | bytearray | memoryview):
        yield target, bytes(source)
    elif not isinstance(source, str | os.PathLike):
        raise InvalidRequest(
            f"files: {target} must be a path or bytes, not {type(source).__name__}"
        )
    elif os.path.isdir(source) and os.access(source, os.R_OK):
        for name in sorted(os.listdir(source)):
            if name != artifacts.BYTECODE:
                yield from _expand(target / name, Path(source, name))
    elif os.path.isfile(source) and os.access(source, os.R_OK):
        yield target, Path(source)
    else:
        hint = " To give a file's contents, pass bytes." if isinstance(source, str) else ""
        raise InvalidRequest(
            f"files: {target} is to come from {os.fspath(source)!r:.300}, "
            f"which is not a readable file or folder.{hint}"
        )


def _write_files(plan: Plan, folder: Path) -> None:
    for target, content in plan.items():
        path = folder / target
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        else:
            shutil.copyfile(content, path)

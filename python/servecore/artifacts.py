"""Numbered folders of tensors with a manifest, written whole.

A writer fills a hidden staging folder, syncs it and renames it into place. It holds a flock on that
folder meanwhile, so one that nobody holds was left by a dead writer. A flock on the parent orders
the short steps: making a staging folder, taking a number and pruning.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.errors import Error, InvalidRequest
from servecore.extras import imported, require

MANIFEST_NAME = "servecore-manifest.json"
FORMAT = 1
BYTECODE = "__pycache__"  # Python writes it beside a model.py, so it is no part of an artifact.
LOCK_SECONDS = 60.0

_STAGING = ".servecore-staging-"
_NUMBER = re.compile(r"0|[1-9][0-9]*")


class CorruptArtifact(Error, ValueError):
    """A folder does not match its manifest, or the manifest cannot be read."""


def check_name(name: object) -> None:
    """Raise InvalidRequest unless `name` can only mean a visible folder directly in its parent."""
    if not isinstance(name, str) or not re.fullmatch(r"[^./\0][^/\0]*", name):
        raise InvalidRequest(
            f"{name!r} is not a valid name: it must be a str that names one folder, "
            "with no slash, NUL or leading dot"
        )


def version_numbers(model_folder: Path) -> list[int]:
    """Return, in order, the subfolders that are plain integers with no leading zero."""
    with os.scandir(model_folder) as entries:
        return sorted(int(e.name) for e in entries if _NUMBER.fullmatch(e.name) and e.is_dir())


def file_digest(path: str | os.PathLike[str], algorithm: str = "sha256") -> str:
    """Return a file's hex digest, reading it a piece at a time."""
    with open(path, "rb") as file:
        # Otherwise a FIPS system refuses MD5.
        digest = hashlib.new(algorithm, usedforsecurity=False)
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def verify(folder: Path) -> bool:
    """Return True if a folder matches its manifest and False if it has none, or raise."""
    if not os.path.lexists(folder / MANIFEST_NAME):
        return False
    try:
        listed, found = _read_manifest(folder / MANIFEST_NAME), _contents(folder)
        # Only what was found in the folder is opened, so a manifest cannot point outside it.
        if missing := listed.keys() - found.keys():
            raise CorruptArtifact(f"{folder}: {min(missing)} is in the manifest but is missing")
        if unlisted := found.keys() - listed.keys():
            raise CorruptArtifact(f"{folder}: {min(unlisted)} is not in the manifest")
        for name, (size, _) in listed.items():
            if not found[name].is_file(follow_symlinks=False):
                raise CorruptArtifact(f"{folder}: {name} is not a regular file")
            if (actual := found[name].stat().st_size) != size:
                raise CorruptArtifact(
                    f"{folder}: {name} has {actual} bytes, and should have {size}"
                )
        for name, (_, digest) in listed.items():
            if file_digest(found[name]) != digest:
                raise CorruptArtifact(f"{folder}: {name} does not match the manifest's SHA-256")
    except OSError as error:
        raise CorruptArtifact(f"{folder} cannot be checked: {error}") from error
    return True


def _read_manifest(path: Path) -> dict[str, tuple[int, str]]:
    try:
        if not path.is_file():
            raise ValueError("not a regular file")
        manifest = json.loads(path.read_bytes())
        version = manifest["format"]
        if version == FORMAT:
            return {name: (f["size"], f["sha256"]) for name, f in manifest["files"].items()}
        if not version > FORMAT:
            raise ValueError(f"unknown format {version}")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise CorruptArtifact(f"{path} is unreadable: {type(error).__name__}: {error}") from None
    raise CorruptArtifact(
        f"{path} has format {version}, and this servecore reads format {FORMAT}. Upgrade servecore."
    )


def _contents(folder: Path, prefix: str = "") -> dict[str, os.DirEntry[str]]:
    """Return what a manifest accounts for, by relative name. Links are not followed."""
    found: dict[str, os.DirEntry[str]] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if entry.name == BYTECODE or name == MANIFEST_NAME:
                continue
            if entry.is_dir(follow_symlinks=False):
                found |= _contents(Path(entry), f"{name}/")
            else:
                found[name] = entry
    return found


def to_arrays(tensors: Mapping[str, Any]) -> dict[str, NDArray[Any]]:
    """Return the tensors as `save_arrays` needs them, or raise InvalidRequest naming one."""
    if not isinstance(tensors, Mapping):
        raise InvalidRequest(f"tensors must map names to tensors, not be {type(tensors).__name__}")
    safetensors = require("safetensors", extra="models")
    save = require("safetensors.numpy", extra="models").save
    arrays = {}
    for name, tensor in tensors.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise InvalidRequest(f"{name!r} cannot name a tensor: use a str, but not __metadata__")
        try:
            arrays[name] = _to_array(tensor)
            save({name: np.empty(0, arrays[name].dtype)})  # Its dtypes vary with its version.
        except (TypeError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            raise InvalidRequest(f"cannot store tensor {name!r}: {error}") from error
    return arrays


def _to_array(tensor: Any) -> NDArray[Any]:
    if (torch := imported("torch")) and isinstance(tensor, torch.Tensor):
        name = str(tensor.dtype).removeprefix("torch.")
        if name == "bfloat16" or name.startswith("float8_"):  # NumPy has none of its own.
            bits = tensor.detach().resolve_neg().view(getattr(torch, f"int{8 * tensor.itemsize}"))
            tensor = bits.numpy(force=True).view(
                getattr(require("ml_dtypes", extra="models"), name)
            )
        else:
            tensor = tensor.numpy(force=True)
    if not isinstance(tensor, np.ndarray | np.generic):
        raise TypeError(f"{type(tensor).__name__} is not a NumPy array or a PyTorch tensor")
    if type(tensor) is not np.ndarray and isinstance(tensor, np.ma.MaskedArray):
        raise TypeError("its mask would be lost")
    # safetensors ignores strides, and writes whatever follows the first element.
    array = np.asarray(tensor, order="C")
    if not array.dtype.isnative and array.dtype.type.__module__ == "ml_dtypes":
        # Some releases of ml_dtypes do not swap bytes when asked to.
        array = array.view(f"u{array.itemsize}").byteswap().view(array.dtype.type)
    return array


def save_arrays(arrays: Mapping[str, NDArray[Any]], path: Path) -> None:
    """Write what `to_arrays` returned as a safetensors file."""
    safetensors = require("safetensors", extra="models")
    path.touch()
    mode = path.stat().st_mode
    try:
        require("safetensors.numpy", extra="models").save_file(arrays, path)
    except safetensors.SafetensorError as error:
        raise OSError(f"cannot write {path}: {error}") from error
    path.chmod(mode)  # safetensors may put a file in its place that only we can read.


def seal(folder: Path) -> None:
    """Write a folder's manifest, and put all that it holds on the disk."""
    files = {
        name: {"size": entry.stat().st_size, "sha256": file_digest(entry)}
        for name, entry in sorted(_contents(folder).items())
    }
    manifest = json.dumps({"format": FORMAT, "files": files}, indent=2)
    (folder / MANIFEST_NAME).write_text(manifest + "\n", encoding="ascii")
    for path in (*folder.rglob("*"), folder):
        sync(path)


def sync(path: Path) -> None:
    """Put a file's bytes, or a folder's names, on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder: Path, *, seconds: float | None = None) -> Iterator[None]:
    """Exclude other threads and processes from a folder, or raise TimeoutError."""
    seconds = LOCK_SECONDS if seconds is None else seconds
    deadline = time.monotonic() + seconds
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another writer has kept {folder} locked for {seconds:g} s")
            time.sleep(0.002)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would leave it with a forked child.
        os.close(descriptor)


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """Lend a hidden folder in `parent`, making that if need be, and clear up after dead writers."""
    absent = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    parent.mkdir(parents=True, exist_ok=True)
    for folder in absent:
        sync(folder.parent)
    stage = parent / (_STAGING + os.urandom(8).hex())
    with contextlib.ExitStack() as stack:
        with locked(parent):  # So that nobody lists a new staging folder before it is locked.
            others = [name for name in os.listdir(parent) if name.startswith(_STAGING)]
            stage.mkdir()
            stack.enter_context(locked(stage))
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        for name in others:
            # It may be in use, gone already or another user's, and none of those stops us.
            with contextlib.suppress(OSError), locked(parent / name, seconds=0):
                shutil.rmtree(parent / name)
        yield stage


def commit(sealed: Path, parent: Path) -> int:
    """Rename a sealed folder to the next number, and return that. Requires: `parent`'s lock."""
    taken = [int(name) for name in os.listdir(parent) if _NUMBER.fullmatch(name)]
    version = max(taken, default=0) + 1
    sealed.rename(parent / str(version))
    sync(parent)
    return version


def prune(parent: Path, keep: int, stage: Path) -> None:
    """Move all but the newest `keep` versions that have a manifest into a staging folder.

    Requires: `parent`'s lock, and `keep >= 1`, so that the highest number stays taken.
    """
    folders = [parent / str(version) for version in version_numbers(parent)]
    ours = [folder for folder in folders if os.path.isfile(folder / MANIFEST_NAME)]
    for folder in ours[:-keep]:
        folder.rename(stage / folder.name)
    sync(parent)  # They must be gone for good before any of their files is.

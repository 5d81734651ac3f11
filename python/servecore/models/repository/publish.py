"""`publish`: writes tensors and files as a model's next version."""

import os
from collections.abc import Mapping
from functools import partial
from typing import Any

from servecore import artifacts
from servecore.artifacts.versions import StrPath, refuse_path_as_text
from servecore.errors import InvalidConfig
from servecore.models.config import format_config, parse_config, read_config


def publish(
    repository: StrPath,
    name: str,
    tensors: Mapping[str, Any],
    *,
    files: Mapping[str, StrPath | bytes] | None = None,
    config: Mapping[str, Any] | StrPath | None = None,
    keep: int | None = None,
) -> int:
    """Write a model's next version atomically, and return its number.

    `tensors`, from NumPy or PyTorch, are saved as model.safetensors. `files` maps a path within the
    version to bytes, or to a file or folder to copy. `config` (a dict, JSON or pbtxt text, or a
    Path) is checked, and replaces the model's config.pbtxt. With `keep`, only that many published
    versions remain, counting the new one.
    """
    artifacts.check_name(name)
    checked = None if config is None else _check_config(config, name)
    arrays = artifacts.to_arrays(tensors)
    text = None if checked is None else format_config(checked)
    publisher = artifacts.Publisher(
        repository, name, files=files, config=text, keep=keep, has_tensors=bool(arrays)
    )
    return publisher.publish(
        partial(artifacts.save_arrays, arrays), lambda model: read_config(model) == checked
    )


def _check_config(config: Mapping[str, Any] | StrPath, name: str) -> dict[str, Any]:
    refuse_path_as_text(config)
    checked = read_config(config) if isinstance(config, os.PathLike) else parse_config(config)
    if checked.get("name", name) != name:
        raise InvalidConfig(f"the config is for {checked['name']!r}, but the model is {name!r}")
    return checked

"""Finds models in a repository's root folders. A name may be in only one of them."""

import os
from collections.abc import Iterable
from pathlib import Path

from servecore.errors import InvalidConfig

Roots = tuple[Path, ...]
RootPaths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


def roots_from(paths: RootPaths) -> Roots:
    """Return absolute paths. A folder that is given twice counts once."""
    roots: dict[str, Path] = {}
    for path in [paths] if isinstance(paths, str | bytes | os.PathLike) else paths:
        roots.setdefault(os.path.realpath(path), Path(path).absolute())
    if not roots:
        raise ValueError("a repository needs at least one path")
    return tuple(roots.values())


def listed(paths: Iterable[Path]) -> str:
    return ", ".join(map(str, paths))


def model_names(*roots: Path) -> list[str]:
    """Return the names of the models. Raises OSError if a root cannot be read."""
    names: set[str] = set()
    for root in roots:
        with os.scandir(root) as entries:
            names.update(e.name for e in entries if e.is_dir() and not e.name.startswith("."))
    return sorted(names)


def folders_named(roots: Roots, name: str) -> list[Path]:
    return [root / name for root in roots if os.path.isdir(root / name)]


def folder_of(roots: Roots, name: str) -> Path:
    """Return a model's folder, which may not exist. Raises InvalidConfig if it has several."""
    folders = folders_named(roots, name) if len(roots) > 1 else []
    if len(folders) > 1:
        raise InvalidConfig(f"the model is in more than one repository: {listed(folders)}")
    return folders[0] if folders else roots[0] / name

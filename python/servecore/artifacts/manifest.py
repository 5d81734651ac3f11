"""Writes and verifies a folder's manifest, which lists the size and SHA-256 of each file."""

import json
import os
from pathlib import Path

from servecore.artifacts.digests import cached_digest, file_digest
from servecore.errors import Error

MANIFEST_NAME = "servecore-manifest.json"
FORMAT = 1
BYTECODE = "__pycache__"  # Manifests ignore it, since Python may write it beside a model.py.


class CorruptArtifact(Error, ValueError):
    """A folder does not match its manifest, or the manifest cannot be read."""


def verify(folder: Path) -> bool:
    """Return True if a folder matches its manifest, or False if it has no manifest.

    Raises CorruptArtifact if the folder does not match, or cannot be read.
    """
    if not os.path.lexists(folder / MANIFEST_NAME):
        return False
    try:
        listed, found = _read_manifest(folder / MANIFEST_NAME), _list_files(folder)
        # Only files found by listing the folder are opened, so a manifest cannot point outside it.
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
            if cached_digest(found[name]) != digest:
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


def _list_files(folder: Path, prefix: str = "") -> dict[str, os.DirEntry[str]]:
    """Return the files that a manifest must list, by relative path. A symlink is a file."""
    found: dict[str, os.DirEntry[str]] = {}
    with os.scandir(folder) as entries:
        for entry in entries:
            name = prefix + entry.name
            if entry.name == BYTECODE or name == MANIFEST_NAME:
                continue
            if entry.is_dir(follow_symlinks=False):
                found |= _list_files(Path(entry), f"{name}/")
            else:
                found[name] = entry
    return found


def write_manifest(folder: Path) -> None:
    """Write a folder's manifest, then fsync the folder and everything in it."""
    files = {
        name: {"size": entry.stat().st_size, "sha256": file_digest(entry)}
        for name, entry in sorted(_list_files(folder).items())
    }
    manifest = json.dumps({"format": FORMAT, "files": files}, indent=2)
    (folder / MANIFEST_NAME).write_text(manifest + "\n", encoding="ascii")
    for path in (*folder.rglob("*"), folder):
        sync(path)


def sync(path: Path) -> None:
    """Fsync a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)

"""Creates and prunes numbered folders atomically.

A writer fills a hidden staging folder, syncs it to disk, and renames it to its number. The writer
holds a flock on the staging folder throughout, so an unlocked staging folder was left by a writer
that died, and can be deleted. A second flock, on the parent folder, serialises three short steps:
creating a staging folder, choosing the next number, and pruning.
"""

import contextlib
import fcntl
import os
import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from servecore.artifacts.manifest import MANIFEST_NAME, sync
from servecore.errors import InvalidRequest

_LOCK_TIMEOUT_SECONDS = 60.0

_STAGING_PREFIX = ".servecore-staging-"
_VERSION_NAME = re.compile(r"0|[1-9][0-9]*")


def check_name(name: object) -> None:
    """Raise InvalidRequest unless `name` is a single path component with no leading dot."""
    if not isinstance(name, str) or not re.fullmatch(r"[^./\0][^/\0]*", name):
        raise InvalidRequest(
            f"{name!r} is not a valid name: it must be a str that names one folder, "
            "with no slash, NUL or leading dot"
        )


def version_numbers(model_folder: Path) -> list[int]:
    """Return, sorted, the numbers of the subfolders named by an integer with no leading zero."""
    with os.scandir(model_folder) as entries:
        return sorted(
            int(e.name) for e in entries if _VERSION_NAME.fullmatch(e.name) and e.is_dir()
        )


@contextlib.contextmanager
def locked(folder: Path, *, seconds: float | None = None) -> Iterator[None]:
    """Hold an exclusive flock on a folder. Raises TimeoutError after waiting `seconds` for it."""
    seconds = _LOCK_TIMEOUT_SECONDS if seconds is None else seconds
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
        # Closing alone would not release the lock if a forked child shares the descriptor.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextlib.contextmanager
def staging(parent: Path) -> Iterator[Path]:
    """Yield a new staging folder in `parent`, and delete whatever is left of it afterwards.

    Creates `parent` if it is missing, and deletes the staging folders of writers that died.
    """
    absent = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    parent.mkdir(parents=True, exist_ok=True)
    for folder in absent:
        sync(folder.parent)
    stage = parent / (_STAGING_PREFIX + os.urandom(8).hex())
    with contextlib.ExitStack() as stack:
        # Under the parent's lock, no other writer can see the new folder before it is locked.
        with locked(parent):
            others = _staging_folders(parent)
            stage.mkdir()
            stack.enter_context(locked(stage))
        stack.callback(shutil.rmtree, stage, ignore_errors=True)
        _remove_unlocked(others)
        yield stage


def remove_abandoned(parent: Path) -> None:
    """Delete the staging folders of writers that died, unless `parent` is locked or unreadable."""
    with contextlib.suppress(OSError):
        with locked(parent, seconds=0):
            stages = _staging_folders(parent)
        _remove_unlocked(stages)


def _staging_folders(parent: Path) -> list[Path]:
    """Requires: `parent`'s lock."""
    return [parent / name for name in os.listdir(parent) if name.startswith(_STAGING_PREFIX)]


def _remove_unlocked(stages: list[Path]) -> None:
    for stage in stages:
        # Skip a folder that is in use, is already gone, or belongs to another user.
        with contextlib.suppress(OSError), locked(stage, seconds=0):
            shutil.rmtree(stage)


def commit(finished: Path, parent: Path) -> int:
    """Rename a finished folder to the next version number, and return that number.

    Requires: `parent`'s lock.
    """
    taken = [int(name) for name in os.listdir(parent) if _VERSION_NAME.fullmatch(name)]
    version = max(taken, default=0) + 1
    finished.rename(parent / str(version))
    sync(parent)
    return version


def prune(parent: Path, keep: int, stage: Path) -> None:
    """Move old versions into the staging folder `stage`, to be deleted with it.

    The newest `keep` versions stay. Versions without a manifest are neither counted nor moved.
    Requires: `parent`'s lock, and `keep >= 1`, so that the highest number is never reused.
    """
    folders = [parent / str(version) for version in version_numbers(parent)]
    published = [folder for folder in folders if os.path.isfile(folder / MANIFEST_NAME)]
    for folder in published[:-keep]:
        folder.rename(stage / folder.name)
    sync(parent)  # The renames must be on disk before any of the versions' files is deleted.

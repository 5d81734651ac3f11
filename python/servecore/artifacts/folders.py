"""Numbered folders, written whole.

A writer fills a hidden staging folder, syncs it and renames it into place. It holds a flock on that
folder meanwhile, so one that nobody holds was left by a dead writer. A flock on the parent orders
the short steps: making a staging folder, taking a number and pruning.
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

LOCK_SECONDS = 60.0

_STAGING = ".servecore-staging-"
_NUMBER = re.compile(r"0|[1-9][0-9]*")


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

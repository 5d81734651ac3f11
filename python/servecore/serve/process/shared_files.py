"""The files that a server's workers share: the cache's segment and a folder of statistics.

They end with the server. If all of its processes are killed, the next server removes them. Each
process holds a lock on them, which the kernel drops when it dies. A pid could not tell us that,
since the server may be in another container.

A file is locked before it gets its name, and no name is used twice. So a file that is found
unlocked is never used again.
"""

import contextlib
import fcntl
import os
import shutil
import struct
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from servecore.cache.shared import segment

_STATS_PREFIX = "servecore-"
_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
_SERVER_BYTE = (1 << 63) - 2  # past the bytes that a shared cache locks


@contextlib.contextmanager
def temporary_segment() -> Iterator[str]:
    """Yield a shared cache's name. The segment is empty, for the first worker to initialize."""
    name = segment.temporary_name()
    with _temporary(segment.path_of(name), lambda path: path.touch(0o600, exist_ok=False)):
        yield name


@contextlib.contextmanager
def temporary_stats_dir() -> Iterator[Path]:
    folder = Path(tempfile.gettempdir(), _STATS_PREFIX + segment.temporary_name())
    with _temporary(folder, lambda path: path.mkdir(0o700)):
        yield folder


@contextlib.contextmanager
def holding(*paths: Path) -> Iterator[None]:
    """Keep other servers from removing these files and folders."""
    lock = _FLOCK.pack(fcntl.F_RDLCK, 0, _SERVER_BYTE, 1, 0)
    with contextlib.ExitStack() as stack:
        for path in paths:
            # It may be gone, or be on a file system with no locks, where nothing looks abandoned.
            with contextlib.suppress(OSError):
                fcntl.fcntl(stack.enter_context(_opened(path)), fcntl.F_OFD_SETLK, lock)
        yield


def remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def remove_abandoned() -> None:
    """Remove what this user's killed servers left."""
    paths = [segment.path_of(name) for name in segment.names() if segment.is_temporary(name)]
    for folder in Path(tempfile.gettempdir()).glob(f"{_STATS_PREFIX}*"):
        if segment.is_temporary(folder.name.removeprefix(_STATS_PREFIX)):
            paths.append(folder)
    for path in paths:
        with contextlib.suppress(OSError), _opened(path) as fd:
            if os.fstat(fd).st_uid == os.geteuid() and not _is_locked(fd):
                remove(path)


def _is_locked(fd: int) -> bool:
    """Any byte counts, so a segment also stays while any other process is attached to it."""
    found = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_WRLCK, 0, 0, 0, 0))
    return bool(_FLOCK.unpack(found)[0] != fcntl.F_UNLCK)


@contextlib.contextmanager
def _temporary(path: Path, create: Callable[[Path], None]) -> Iterator[None]:
    create(staged := path.with_name(f".{path.name}"))
    try:
        with holding(staged):
            staged.rename(path)
            yield
    finally:
        remove(staged, path)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)

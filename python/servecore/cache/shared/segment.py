"""The files in POSIX shared memory that hold shared caches.

A segment ends with its settings and secret. They are written last, under a lock on the file, so a
segment without them is one whose creator died, and the next process starts it again. A finished
segment is opened without that lock, so a process that is stopped as it attaches delays nobody.

    | the store | the board of invalidations, if there is a remote tier | trailer |
"""

import contextlib
import dataclasses
import errno
import fcntl
import os
import re
import struct
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from servecore import _core

BOARD_BYTES = 64 << 10

_FOLDER = Path("/dev/shm")
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_PREFIX = f"servecore-{_core.LAYOUT_VERSION}-"  # so other layouts' segments are never opened
_MAGIC = b"servecor"
_TRAILER = struct.Struct(f"<Qd?8s{_core.SECRET_BYTES}s8s")
_CREATION_SECONDS = 60


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    size: int
    ttl: float | None
    exact: bool
    fleet: bytes | None = None  # 8 bytes that stand for a remote tier and its secret

    def __str__(self) -> str:
        remote = "" if self.fleet is None else f", remote and secret {self.fleet.hex()}"
        return f"size={self.size}, ttl={self.ttl}, exact={self.exact}{remote}"

    @property
    def length(self) -> int:
        return self.size + (0 if self.fleet is None else BOARD_BYTES)

    @property
    def board_offset(self) -> int:
        return self.size - _core.TRAILER_BYTES


def open_store(name: str, settings: Settings, new_secret: Callable[[], bytes]) -> _core.Store:
    """Attach to the named segment, or create it."""
    with _finished_or_locked(name, os.O_CREAT) as fd:
        if found := _read_trailer(fd):
            if found[0] != settings:
                raise ValueError(
                    f"the shared cache {name!r} has {found[0]}, not {settings}. Use its settings "
                    f"or another name, or remove it with Cache.unlink({name!r})."
                )
            return _core.Store(settings.size, found[1], None, fd, False)
        os.fchmod(fd, 0o600)  # whatever the umask
        _reserve(fd, name, settings.length)
        secret = new_secret()
        store = _core.Store(settings.size, secret, None, fd, True)
        fields = settings.size, settings.ttl or 0, settings.exact, settings.fleet or b""
        os.pwrite(fd, _TRAILER.pack(*fields, secret, b""), settings.length - _TRAILER.size)
        os.pwrite(fd, _MAGIC, settings.length - len(_MAGIC))  # who sees this can read the rest
        return store


def attach(name: str) -> tuple[_core.Store, Settings]:
    """Open a segment with whatever settings it has. Raises FileNotFoundError if there is none."""
    with contextlib.suppress(FileNotFoundError), _finished_or_locked(name, 0) as fd:
        if found := _read_trailer(fd):
            return _core.Store(found[0].size, found[1], None, fd, False), found[0]
    raise FileNotFoundError(f"there is no shared cache named {name!r}")


def names() -> list[str]:
    """Return the names of this release's segments, whoever owns them."""
    return [path.name.removeprefix(_PREFIX) for path in sorted(_FOLDER.glob(f"{_PREFIX}*"))]


def unlink(name: str) -> bool:
    """Remove the name's segments, those of other releases too. Returns whether there were any."""
    pattern = rf"servecore-\d+-{re.escape(_path(name).name.removeprefix(_PREFIX))}"
    paths = [path for path in _FOLDER.iterdir() if re.fullmatch(pattern, path.name)]
    for path in paths:
        path.unlink(missing_ok=True)
    return bool(paths)


def _path(name: str) -> Path:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise ValueError(
            "a shared cache's name has 1 to 128 letters, digits, '_', '.' or '-', and does not "
            f"start with the last two; got {name!r}"
        )
    return _FOLDER / f"{_PREFIX}{name}"


@contextlib.contextmanager
def _finished_or_locked(name: str, flags: int) -> Iterator[int]:
    path, deadline = _path(name), time.monotonic() + _CREATION_SECONDS
    while time.monotonic() < deadline:
        fd = os.open(path, flags | os.O_RDWR | os.O_NOFOLLOW, 0o600)
        try:
            found = os.fstat(fd)
            if found.st_uid != os.geteuid() or found.st_mode & 0o077:
                raise PermissionError(
                    f"the shared cache {name!r} is not private to this user: {path} has owner "
                    f"{found.st_uid} and mode {found.st_mode & 0o777:o}"
                )
            if (_read_trailer(fd) or _try_lock(fd)) and os.fstat(fd).st_nlink > 0:
                yield fd
                return
        finally:
            fcntl.flock(fd, fcntl.LOCK_UN)  # the store's mapping would keep it after a close
            os.close(fd)
        time.sleep(0.002)
    raise TimeoutError(f"another process has been creating the shared cache {name!r} for a minute")


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _read_trailer(fd: int) -> tuple[Settings, bytes] | None:
    length = os.fstat(fd).st_size
    if length < _TRAILER.size:
        return None
    # The read is short if a new creator has just started the segment again.
    trailer = os.pread(fd, _TRAILER.size, length - _TRAILER.size).ljust(_TRAILER.size, b"\0")
    size, ttl, exact, fleet, secret, magic = _TRAILER.unpack(trailer)
    settings = Settings(size, ttl or None, exact, fleet if any(fleet) else None)
    return (settings, secret) if (magic, settings.length) == (_MAGIC, length) else None


def _reserve(fd: int, name: str, size: int) -> None:
    """Take all the memory now. A page that could not be had later would be a SIGBUS."""
    os.ftruncate(fd, 0)
    room = os.fstatvfs(fd)
    free = room.f_bavail * room.f_frsize
    try:
        if room.f_blocks and size > free:  # or tmpfs would fill itself before it failed
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        _path(name).unlink(missing_ok=True)
        raise OSError(
            error.errno,
            f"{error.strerror}: the shared cache {name!r} needs {size} bytes in {_FOLDER}, which "
            f"has {free} free. Enlarge it with docker run --shm-size, a Kubernetes emptyDir of "
            f"medium Memory, or mount -o remount,size=... {_FOLDER}",
        ) from None

"""Creates, opens and removes segments: the files in /dev/shm that hold shared caches.

    | the store | invalidation state, with a remote tier | a path, with a disk tier | trailer |

The trailer holds the cache's settings and hash secret. The creator locks the file and writes the
trailer last. An unlocked segment without a trailer was therefore left by a creator that died, and
the next process initializes it again. Opening a finished segment takes no lock, so a process that
is stopped while it attaches delays nobody.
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

INVALIDATIONS_BYTES = 64 << 10

_FOLDER = Path("/dev/shm")
_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}"
_TEMPORARY_NAME = r"serve-[0-9]+-[0-9a-f]{8}"
_PREFIX = f"servecore-{_core.LAYOUT_VERSION}-"  # another layout's segments are never opened
_MAGIC = b"servecor"
_PATH_BYTES = 4096
_TRAILER = struct.Struct(f"<Qd?B8sH{_core.SECRET_BYTES}s8s")
_CREATION_TIMEOUT_SECONDS = 60


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    """The options that every process of a shared cache must agree on."""

    size: int
    ttl: float | None
    exact: bool
    policy: str
    fleet: bytes | None = None  # identifies the remote tier and its secret; see `fleet_id`
    disk: str | None = None  # the real path of the disk tier's folder

    def __str__(self) -> str:
        remote = "" if self.fleet is None else f", remote and secret {self.fleet.hex()}"
        disk = "" if self.disk is None else f", disk={self.disk!r}"
        options = f"ttl={self.ttl}, exact={self.exact}, policy={self.policy}{disk}{remote}"
        return f"size={self.size}, {options}"

    @property
    def length(self) -> int:
        invalidations = 0 if self.fleet is None else INVALIDATIONS_BYTES
        return self.size + invalidations + (0 if self.disk is None else _PATH_BYTES)

    @property
    def invalidations_offset(self) -> int:
        return self.size - _core.TRAILER_BYTES


def temporary_name() -> str:
    """Return a name for a cache that a server shares with its workers, and removes at exit."""
    return f"serve-{os.getpid()}-{os.urandom(4).hex()}"


def is_temporary(name: str) -> bool:
    return re.fullmatch(_TEMPORARY_NAME, name) is not None


def open_store(name: str, settings: Settings, new_secret: Callable[[], bytes]) -> _core.Store:
    """Attach to the named segment, or create it."""
    with _open_finished_or_locked(name, os.O_CREAT) as fd:
        if found := _read_trailer(fd):
            if found[0] != settings:
                raise ValueError(
                    f"the shared cache {name!r} has {found[0]}, not {settings}. Use its settings "
                    f"or another name, or remove it with Cache.unlink({name!r})."
                )
            return _store(fd, *found, is_new=False)
        os.fchmod(fd, 0o600)  # regardless of the umask
        _reserve(fd, name, settings.length)
        secret, path = new_secret(), os.fsencode(settings.disk or "")
        store = _store(fd, settings, secret, is_new=True)
        policy = _core.POLICIES.index(settings.policy)
        fields = settings.size, settings.ttl or 0, settings.exact, policy, settings.fleet or b""
        ending = path + _TRAILER.pack(*fields, len(path), secret, b"")
        os.pwrite(fd, ending, settings.length - len(ending))
        # The magic goes last: a process that sees it may rely on the rest of the segment.
        os.pwrite(fd, _MAGIC, settings.length - len(_MAGIC))
        return store


def attach(name: str) -> tuple[_core.Store, Settings]:
    """Open an existing segment, whatever its settings. Raises FileNotFoundError if it is absent."""
    with contextlib.suppress(FileNotFoundError), _open_finished_or_locked(name, 0) as fd:
        if found := _read_trailer(fd):
            return _store(fd, *found, is_new=False), found[0]
    raise FileNotFoundError(f"there is no shared cache named {name!r}")


def names() -> list[str]:
    """Return the names of the segments that have this release's layout, whoever owns them."""
    return [path.name.removeprefix(_PREFIX) for path in sorted(_FOLDER.glob(f"{_PREFIX}*"))]


def unlink(name: str) -> bool:
    """Remove the segments of this name, in every layout. Return whether there were any."""
    pattern = rf"servecore-\d+-{re.escape(path_of(name).name.removeprefix(_PREFIX))}"
    paths = [path for path in _FOLDER.iterdir() if re.fullmatch(pattern, path.name)]
    for path in paths:
        path.unlink(missing_ok=True)
    return bool(paths)


def _store(fd: int, settings: Settings, secret: bytes, *, is_new: bool) -> _core.Store:
    return _core.Store(settings.size, secret, None, fd, is_new, settings.policy)


def path_of(name: str) -> Path:
    if not isinstance(name, str) or not re.fullmatch(_NAME, name):
        raise ValueError(
            "a shared cache's name has 1 to 128 letters, digits, '_', '.' or '-', and does not "
            f"start with '.' or '-'; got {name!r}"
        )
    return _FOLDER / f"{_PREFIX}{name}"


@contextlib.contextmanager
def _open_finished_or_locked(name: str, flags: int) -> Iterator[int]:
    """Yield the segment's descriptor, once the segment is finished or we hold its file lock."""
    path, deadline = path_of(name), time.monotonic() + _CREATION_TIMEOUT_SECONDS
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
            fcntl.flock(fd, fcntl.LOCK_UN)  # closing would not unlock a file that is still mapped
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
    """Return the settings and the hash secret, or None if the segment is not finished."""
    length = os.fstat(fd).st_size
    if length < _TRAILER.size:
        return None
    # The read is short if a new creator has just truncated the file.
    trailer = os.pread(fd, _TRAILER.size, length - _TRAILER.size).ljust(_TRAILER.size, b"\0")
    size, ttl, exact, policy, fleet, path_size, secret, magic = _TRAILER.unpack(trailer)
    if magic != _MAGIC:
        return None
    disk = os.fsdecode(os.pread(fd, path_size, length - _TRAILER.size - path_size))
    settings = Settings(
        size,
        ttl or None,
        exact,
        _core.POLICIES[policy],
        fleet if any(fleet) else None,
        disk or None,
    )
    return (settings, secret) if settings.length == length else None


def _reserve(fd: int, name: str, size: int) -> None:
    """Allocate all the memory now, since a page that tmpfs cannot supply later raises SIGBUS."""
    os.ftruncate(fd, 0)
    filesystem = os.fstatvfs(fd)
    free = filesystem.f_bavail * filesystem.f_frsize
    try:
        if filesystem.f_blocks and size > free:  # fallocate would fill /dev/shm before it failed
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        os.posix_fallocate(fd, 0, size)
    except OSError as error:
        path_of(name).unlink(missing_ok=True)
        raise OSError(
            error.errno,
            f"{error.strerror}: the shared cache {name!r} needs {size} bytes in {_FOLDER}, which "
            f"has {free} free. Enlarge it with docker run --shm-size, a Kubernetes emptyDir of "
            f"medium Memory, or mount -o remount,size=... {_FOLDER}",
        ) from None

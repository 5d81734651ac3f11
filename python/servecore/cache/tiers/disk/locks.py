"""The file locks that we hold beside SQLite's own."""

import contextlib
import fcntl
import os
import random
import struct
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

LOCK_SECONDS = 20.0  # a writer that makes no progress for this long is taken to be stopped

_URGENT_POLL_SECONDS = 0.0005
_POLL_SECONDS = 0.002, 0.02
_LONG_HOLD_SECONDS = 0.02

_waiting_fds: set[int] = set()


class WriterLock:
    """Lets one thread of one process write. Unlike SQLite's, it covers replacing the database.

    A wait has no limit while other writers make progress, since a busy disk is not a failing one.
    """

    def __init__(self, folder: Path, wal: Path) -> None:
        self._folder, self._wal = folder, wal
        self._pause = 0.0
        self.progress_at = 0.0  # when a wait last saw another writer's progress

    @contextlib.contextmanager
    def held(self, timeout: float, *, urgent: bool = False) -> Iterator[None]:
        """An `urgent` caller polls more often, so it usually goes before the others."""
        fd = os.open(self._folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _waiting_fds.add(fd)
            self._acquire(fd, timeout, urgent)
            acquired_at = time.monotonic()
            yield
            # After a long turn, give the waiters a chance before the next one.
            self._pause = _POLL_SECONDS[0] * (time.monotonic() - acquired_at > _LONG_HOLD_SECONDS)
        finally:
            _waiting_fds.discard(fd)
            fcntl.flock(fd, fcntl.LOCK_UN)
            os.close(fd)

    def _acquire(self, fd: int, timeout: float, urgent: bool) -> None:
        if self._pause and not urgent:
            time.sleep(self._pause)
        since, progress = time.monotonic(), None
        while True:
            with contextlib.suppress(BlockingIOError):
                return fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if (written_at := self._written_at()) != progress:
                self.progress_at = since = time.monotonic()
                progress = written_at
            elif time.monotonic() - since > timeout:
                raise TimeoutError(f"another writer has held its lock for {timeout:g} s")
            time.sleep(_URGENT_POLL_SECONDS if urgent else _random.uniform(*_POLL_SECONDS))

    def _written_at(self) -> int:
        try:
            return self._wal.stat().st_mtime_ns
        except FileNotFoundError:
            return 0


_random = random.SystemRandom()  # a forked child must not repeat its parent's pauses


def _close_in_child() -> None:
    """A child's copy would keep the lock held if its parent were killed."""
    while _waiting_fds:
        os.close(_waiting_fds.pop())


os.register_at_fork(after_in_child=_close_in_child)


class InUseLocks:
    """Repeats the two locks by which SQLite says that a process has the database open.

    SQLite's are POSIX locks, which a process loses when it closes any descriptor of the file, as
    `shutil.copytree` does. The next process to leave would then delete the WAL from under this one.
    These belong to their own descriptors. Closing those drops SQLite's locks too, so there is one
    pair for all of a process's connections to a file. Hold `lock` while one opens or closes.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self._connections: Counter[object] = Counter()
        self._fds: dict[object, list[int]] = {}

    def add(self, file_id: object, database: Path, shm: Path) -> None:
        self._connections[file_id] += 1
        if file_id not in self._fds:
            fds = self._fds[file_id] = []
            for path, start, length in ((database, 0x40000002, 510), (shm, 128, 1)):
                with contextlib.suppress(OSError):  # SQLite's own locks are usually enough
                    fds.append(os.open(path, os.O_RDONLY))
                    region = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)
                    fcntl.fcntl(fds[-1], fcntl.F_OFD_SETLK, region)

    def remove(self, file_id: object) -> None:
        self._connections[file_id] -= 1
        if not self._connections[file_id]:
            del self._connections[file_id]
            for fd in self._fds.pop(file_id):
                os.close(fd)


in_use = InUseLocks()

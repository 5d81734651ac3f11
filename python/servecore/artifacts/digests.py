"""Digests of files, and a cache of them, so that an unchanged file is hashed once."""

import contextlib
import functools
import hashlib
import os
import time

from servecore import timestamps

_MAX_CACHED_FILES = 16384
_LARGE_BYTES = 1 << 20  # a smaller file is hashed again, rather than waited for


def file_digest(path: str | os.PathLike[str], algorithm: str = "sha256") -> str:
    """Return a file's hex digest, without holding the whole file in memory."""
    with open(path, "rb") as file:
        # A FIPS system refuses MD5 unless usedforsecurity is False.
        digest = hashlib.new(algorithm, usedforsecurity=False)
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def cached_digest(path: str | os.PathLike[str]) -> str:
    """Return a file's SHA-256, from the cache if the file's stamp is unchanged.

    A digest is cached only if any write that it does not cover will change the stamp.
    """
    with open(path, "rb") as file:  # opening makes NFS fetch the current stamp
        status = os.fstat(file.fileno())
        entry = _cache_entry(os.fspath(path), timestamps.stamp_of(status))
        if entry:
            return entry[0]
        is_settled = _settle(file.fileno(), status)
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        # A file in /proc or /sys changes without a new stamp. It also misreports its size.
        if is_settled and file.tell() == status.st_size:
            entry[:] = [digest]
        return digest


@functools.lru_cache(_MAX_CACHED_FILES)
def _cache_entry(path: str, stamp: tuple[int, ...]) -> list[str]:
    """Return the list that holds the file's digest, and is empty until that is known."""
    return []


def _settle(descriptor: int, status: os.stat_result) -> bool:
    """Try to ensure that any write from now on changes the file's stamp. Return whether it will."""
    changed_ns = status.st_ctime_ns
    if timestamps.is_recent(changed_ns, time.time_ns()):
        if status.st_size < _LARGE_BYTES or timestamps.tick_of(changed_ns) > timestamps.TICK_NS:
            return False
        time.sleep(timestamps.TICK_NS / 1e9)
    # A `write` sets the times as it begins. This seek waits for one that is still running.
    with contextlib.suppress(OSError):
        os.lseek(descriptor, 0, os.SEEK_DATA)
    os.lseek(descriptor, 0, os.SEEK_SET)
    # A write through a memory map sets them only if the page is clean.
    with contextlib.suppress(OSError):
        os.fdatasync(descriptor)
    return True

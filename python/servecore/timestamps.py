"""When a file's timestamps can be trusted to show its next change."""

import os

# A file's times move in ticks, so a second write within one tick may leave them as they were.
TICK_NS = 25_000_000
_COARSE_TICK_NS = 2_000_000_000  # on file systems that keep whole seconds


def tick_of(changed_ns: int) -> int:
    """Return the tick of the file system that gave a file this ctime."""
    return TICK_NS if changed_ns % 10**9 else _COARSE_TICK_NS


def is_recent(changed_ns: int, now_ns: int) -> bool:
    """Whether a file with this ctime could be written at `now_ns`, and keep its timestamps."""
    return abs(now_ns - changed_ns) < tick_of(changed_ns)


def stamp_of(status: os.stat_result) -> tuple[int, ...]:
    """Return the fields that change when a file is written or replaced, with the ctime first."""
    return status.st_ctime_ns, status.st_mtime_ns, status.st_size, status.st_ino, status.st_dev

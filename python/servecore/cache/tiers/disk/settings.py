"""`Disk`, the settings of a disk tier."""

import dataclasses
import math
import os

from servecore.cache.size import format_size, parse_size

MIN_SIZE = 1 << 20
MAX_SIZE = 60 << 40  # SQLite numbers its pages with 32 bits


@dataclasses.dataclass(frozen=True, slots=True, init=False, repr=False)
class Disk:
    """A folder for `Cache(disk=...)`, in which entries outlive the process and the boot.

    The folder is made on first use, and any number of this user's processes on one host may use it.
    `size` bounds all of its files, and may change between runs. Another process's `invalidate`,
    `clear` or `delete` takes effect in this one's memory within `sync_seconds`.
    """

    path: str
    size: int
    sync_seconds: float

    def __init__(
        self, path: str | os.PathLike[str], *, size: int | str, sync_seconds: float = 1.0
    ) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"path must be a str or a Path, not {type(path).__name__}")
        if not os.fspath(path):
            raise ValueError("path must name a folder, and is empty")
        if not 0 < sync_seconds < math.inf:
            raise ValueError(f"sync_seconds must be more than 0 seconds, not {sync_seconds}")
        object.__setattr__(self, "path", os.path.abspath(os.path.expanduser(path)))
        object.__setattr__(self, "size", parse_size(size, least=MIN_SIZE, most=MAX_SIZE))
        object.__setattr__(self, "sync_seconds", sync_seconds)

    def __repr__(self) -> str:
        return f"Disk({self.path!r}, size={format_size(self.size)!r})"

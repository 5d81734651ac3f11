"""What `servecore cache` does to a disk tier's folder, whether or not a process is using it."""

import contextlib
from collections.abc import Iterator
from typing import Any

from servecore.cache.tiers.disk.budget import Budget
from servecore.cache.tiers.disk.database import FAILURES
from servecore.cache.tiers.disk.folder import FORMAT, Damaged, Folder
from servecore.cache.tiers.disk.invalidation_log import Record
from servecore.cache.tiers.disk.settings import MIN_SIZE, Disk
from servecore.cache.tiers.disk.storage import Storage
from servecore.cache.tiers.sealing import ALL
from servecore.errors import DiskError


def stats(path: str) -> dict[str, Any]:
    with _opened(path, repair=False) as storage:
        capacity, entries = storage.budget.size, storage.count_entries()
    used_bytes = storage.folder.used_bytes()
    return {
        "format": FORMAT,
        "capacity": capacity,
        "used_bytes": used_bytes,
        "entries": entries,
        "utilization": used_bytes / capacity,
    }


def clear(path: str) -> None:
    """Invalidate every entry, and give back its room."""
    with _opened(path, repair=True) as storage:
        storage.append([Record(ALL)])
        storage.sweep()
        storage.folder.damaged.unlink(missing_ok=True)


@contextlib.contextmanager
def _opened(path: str, *, repair: bool) -> Iterator[Storage]:
    folder = Folder(Disk(path, size=MIN_SIZE).path)
    try:
        secret = folder.read_secret()
    except (FileNotFoundError, NotADirectoryError):
        raise FileNotFoundError(f"there is no disk cache in {folder.path}") from None
    except Damaged as error:
        raise DiskError(f"the disk cache in {folder.path} is damaged: {error}") from None
    storage = Storage(str(folder.path), secret, MIN_SIZE)
    with contextlib.closing(storage.database):
        try:
            storage.open(repair=repair)
        except FAILURES as error:
            raise DiskError(f"cannot open the disk cache in {folder.path}: {error}") from None
        with storage.reading() as database:
            ((size,),) = database.read("SELECT CAST(ifnull(size, 0) AS INTEGER) FROM state")
        storage.budget = Budget(folder, max(size, MIN_SIZE))
        yield storage

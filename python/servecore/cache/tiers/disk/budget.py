"""Divides a disk tier's size between the database and SQLite's write-ahead log (WAL).

A transaction adds every page that it changes to the WAL, and a checkpoint empties the WAL. So each
transaction is kept small enough for the WAL's share, by an estimate of the bytes that it changes.
"""

import contextlib
import sqlite3
from collections.abc import Iterator

from servecore.cache.tiers.disk.folder import Folder, size_of
from servecore.cache.tiers.disk.schema import PAGE_BYTES

MAX_ROWS = 8192  # in a transaction

_FIXED_CHANGES = 14 * PAGE_BYTES  # any transaction may change a page of each table and index
_NAME_BYTES, _USE_BYTES = 24, 48  # what an entry takes of `entries_by_name`, and of `uses`
_SMALL_FILES_BYTES = 36 << 10  # the header, and the WAL's index at its smallest
_CHECKPOINT_BYTES = 32 << 20


class Budget:
    def __init__(self, folder: Folder, size: int) -> None:
        self._folder, self.size = folder, size
        # What a transaction may change. It is more than the index of names, even for tiny entries.
        self.step_bytes = min(max(size // 8, _FIXED_CHANGES), 512 << 20)
        # A larger value than a step goes alone. It is in both files until the next checkpoint.
        self.max_value_bytes = min((size - (640 << 10)) // 3, 900 << 20)

    def database_bytes(self, changes: int) -> int:
        """Return how large the database may be, for a transaction that changes this much."""
        wal_bytes = _FIXED_CHANGES + max(self.step_bytes, changes)
        margin = self.size // 64  # for the WAL's headers and index, and errors in the estimates
        return self.size - wal_bytes - margin - _SMALL_FILES_BYTES

    @staticmethod
    def name_changes(entries: int, rows: int) -> int:
        """Names are random, so each row may be on a page of its own in their index."""
        return min(entries * _NAME_BYTES, rows * PAGE_BYTES)

    def value_bytes(self, entries: int) -> int:
        """Return what a step leaves for the pages of the values themselves."""
        return max(self.step_bytes - self.name_changes(entries, MAX_ROWS), self.step_bytes // 8)

    def uses_step(self, entries: int) -> tuple[int, int]:
        """Return how many uses a transaction may note, and how much that may change."""
        if entries * _USE_BYTES <= self.step_bytes:
            return MAX_ROWS, entries * _USE_BYTES
        rows = min(self.step_bytes // (2 * PAGE_BYTES), MAX_ROWS)
        return rows, rows * 2 * PAGE_BYTES

    def make_wal_room(self, db: sqlite3.Connection, changes: int) -> None:
        held = size_of(self._folder.wal)
        if held > _CHECKPOINT_BYTES or (held and held + changes > self.step_bytes):
            checkpoint(db)


@contextlib.contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN IMMEDIATE")
        yield


@contextlib.contextmanager
def durable_transaction(db: sqlite3.Connection, budget: Budget) -> Iterator[None]:
    """A small transaction that survives a power cut. It goes ahead even if the WAL is full."""
    with contextlib.suppress(OSError, sqlite3.OperationalError):
        budget.make_wal_room(db, 0)
    db.execute("PRAGMA synchronous = FULL")
    try:
        with transaction(db):
            yield
    finally:
        db.execute("PRAGMA synchronous = NORMAL")
    # SQLite ignores the end of a damaged WAL, so the changes must not be left there alone.
    with contextlib.suppress(OSError, sqlite3.OperationalError):
        checkpoint(db)


def checkpoint(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise TimeoutError("another process has been in the middle of a read for seconds")

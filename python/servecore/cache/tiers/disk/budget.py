"""Divides a disk tier's size between the database and SQLite's write-ahead log (WAL).

A transaction adds every page that it changes to the WAL, and a checkpoint empties the WAL. So each
transaction is kept small enough for the WAL's share, by an estimate of the bytes that it changes.
"""

import contextlib
import sqlite3
from collections.abc import Iterator

from servecore.cache.tiers.disk.folder import Folder, size_of
from servecore.cache.tiers.disk.schema import PAGE_BYTES

_FIXED_CHANGES = 14 * PAGE_BYTES  # any transaction may change a page of each table and index
_INDEX_BYTES_PER_ENTRY = 64
_SMALL_FILES_BYTES = 36 << 10  # the header, and the WAL's index at its smallest
_CHECKPOINT_BYTES = 32 << 20
_MAX_ROWS = 8192


class Budget:
    def __init__(self, folder: Folder, size: int) -> None:
        self._folder, self.size = folder, size
        self._wal_bytes = min(max(size // 8, 2 * _FIXED_CHANGES), 512 << 20)
        # A transaction may change this much of the entries, and as much again of the indexes.
        self.step_bytes = (self._wal_bytes - _FIXED_CHANGES) // 2
        # A larger value than a step goes alone. It is in both files until the next checkpoint.
        self.max_value_bytes = min((size - (640 << 10)) // 3, 900 << 20)

    def database_bytes(self, changes: int) -> int:
        """Return how large the database may be, for a transaction that changes this much."""
        wal_bytes = max(self._wal_bytes, _FIXED_CHANGES + changes)
        return self.size - wal_bytes - wal_bytes // 256 - _SMALL_FILES_BYTES

    def max_rows(self, entries: int) -> int:
        """Return how many rows a transaction may change. Names are random, so each may be on an
        index page of its own."""
        if entries * _INDEX_BYTES_PER_ENTRY <= self.step_bytes:
            return _MAX_ROWS
        return min(self.step_bytes // (2 * PAGE_BYTES), _MAX_ROWS)

    @staticmethod
    def index_changes(entries: int, rows: int) -> int:
        return min(entries * _INDEX_BYTES_PER_ENTRY, rows * 2 * PAGE_BYTES)

    def make_wal_room(self, db: sqlite3.Connection, changes: int) -> None:
        held = size_of(self._folder.wal)
        if held > _CHECKPOINT_BYTES or held + _FIXED_CHANGES + changes > self._wal_bytes:
            checkpoint(db)


@contextlib.contextmanager
def transaction(db: sqlite3.Connection) -> Iterator[None]:
    with db:
        db.execute("BEGIN IMMEDIATE")
        yield


def checkpoint(db: sqlite3.Connection) -> None:
    if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
        raise TimeoutError("another process has been in the middle of a read for seconds")

"""Makes invalidations and deletions durable, and lists them for every process to replay.

Both take effect on the disk in the transaction that records them. A process's memory and its queued
writes are behind until it replays the log, so both carry their position in the log.
"""

import json
import sqlite3
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from servecore.cache.tiers.disk.budget import Budget, durable_transaction
from servecore.cache.tiers.disk.eviction import delete_ids
from servecore.cache.tiers.disk.folder import Damaged
from servecore.cache.tiers.sealing import ALL

Query = Callable[[str, Sequence[object]], list[Any]]

_KEY_BYTES = 32
_NAMES = range(ALL, 2**32)
_IN_SCOPE = f"?1 IN ({ALL}, model, version, function)"


class Record(NamedTuple):
    """The invalidation of a name or, with a `key`, the deletion of the entry of that name."""

    name: int
    key: bytes = b""  # from `portable_key`


def append(db: sqlite3.Connection, budget: Budget, records: list[Record]) -> bool:
    """Apply the records durably. Return whether a deletion found an entry that was being served."""
    found = False
    with durable_transaction(db, budget):
        for record in records:
            found |= _apply(db, record)
            db.execute("INSERT INTO log (name, key) VALUES (?, ?)", record)
        kept = min(budget.size // 4096, 4096)
        db.execute("DELETE FROM log WHERE number <= last_insert_rowid() - ?", (kept,))
    return found


def records_after(query: Query, position: int) -> list[Record] | None:
    """Return None if the log no longer has that position, or it is another database's."""
    ((rows,),) = query(
        "SELECT json_group_array(json_array(number, ifnull(CAST(name AS INTEGER), -2), hex(key)))"
        " FROM log WHERE number >= ?1 AND EXISTS (SELECT 1 FROM log WHERE number = ?1)",
        (position,),
    )
    found = json.loads(rows)
    if not found or [row[0] for row in found] != list(range(position, position + len(found))):
        return None
    records = [Record(name, bytes.fromhex(key)) for _, name, key in found[1:]]
    if not all(len(key) == _KEY_BYTES or (not key and name in _NAMES) for name, key in records):
        raise Damaged("its log cannot be read")
    return records


def last_position(query: Query) -> int:
    ((position,),) = query("SELECT max(number) FROM log", ())
    if position is None or position <= 0:
        raise Damaged("its log is lost")
    return int(position)


def _apply(db: sqlite3.Connection, record: Record) -> bool:
    name = (record.name,)
    if not record.key:
        db.execute(f"INSERT OR IGNORE INTO dropped SELECT id FROM scopes WHERE {_IN_SCOPE}", name)
        db.execute(f"DELETE FROM scopes WHERE {_IN_SCOPE}", name)
        return False
    rows = db.execute(
        "SELECT id, scope NOT IN dropped FROM entries WHERE name = ?", name
    ).fetchall()
    delete_ids(db, [row_id for row_id, _ in rows])
    return any(is_served for _, is_served in rows)

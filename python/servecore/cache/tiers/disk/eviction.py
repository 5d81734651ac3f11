"""Removes entries: the invalidated and the expired first, and then the least recently used.

An entry that was never used is as old as its id, so those leave in the order in which they lie in
the file, and free whole pages. `horizon` is how far that has come. An entry that was used is as old
as its row in `uses`, which is small, so noting a use never rewrites a value.

Every function here requires `Database.writing`.
"""

import json
import math
import sqlite3
import time
from typing import NamedTuple

from servecore.cache.tiers.disk.budget import MAX_ROWS, Budget, checkpoint, transaction
from servecore.cache.tiers.disk.folder import Damaged, Folder, size_of
from servecore.cache.tiers.disk.schema import PAGE_BYTES

HAS_DEAD_ENTRIES = (
    "SELECT EXISTS (SELECT 1 FROM dropped) OR EXISTS (SELECT 1 FROM entries WHERE expires <= ?)"
)

_SIZE = "ifnull(length(sealed), 0) AS size"


class State(NamedTuple):
    entries: int
    horizon: int
    now: int  # no entry has had a later id, and no use a later time
    file_bytes: int
    used_bytes: int  # the pages of the file that are not free


def read_state(db: sqlite3.Connection) -> State:
    found = db.execute(
        "SELECT entries, horizon, max(horizon, ifnull((SELECT max(id) FROM entries), 0),"
        " ifnull((SELECT max(time) FROM uses), 0)),"
        " page_count * ?1, (page_count - freelist_count) * ?1"
        " FROM state, pragma_page_count, pragma_freelist_count",
        (PAGE_BYTES,),
    ).fetchone()
    if found is None or not all(type(each) is int and 0 <= each < 2**62 for each in found):
        raise Damaged("its counters cannot be right")
    return State(*found)


def note_uses(db: sqlite3.Connection, budget: Budget, names: list[int]) -> None:
    """An entry among the newest sixteenth is left alone, so rereading a cache writes nothing."""
    state = read_state(db)
    step, changes = budget.uses_step(state.entries)
    for start in range(0, len(names), step):
        part = names[start : start + step]
        budget.make_wal_room(db, min(changes, len(part) * 2 * PAGE_BYTES))
        db.execute(
            "INSERT OR REPLACE INTO uses SELECT entries.id, ?1 FROM json_each(?2) AS wanted"
            " CROSS JOIN entries ON name = wanted.value LEFT JOIN uses ON uses.id = entries.id"
            " WHERE ifnull(time, entries.id) < ?3",
            (state.now, json.dumps(part), state.now - state.entries // 16),
        )


def make_room(
    db: sqlite3.Connection, folder: Folder, budget: Budget, needed: int, limit: int
) -> State:
    """Evict and shrink, until the database can grow by `needed` bytes and stay within `limit`."""
    state = read_state(db)
    if max(state.file_bytes, state.used_bytes + needed) + size_of(folder.damaged) > limit:
        folder.damaged.unlink(missing_ok=True)
    while (excess := state.used_bytes + needed - limit) > 0:
        if not state.entries:
            raise OSError("its size is too small for this write")
        if not remove_dead(db, budget):
            _evict(db, budget, state, excess + limit // 64)
        state = read_state(db)
    if state.file_bytes > limit:
        while shrink(db, budget, limit):
            pass
        checkpoint(db)
    return state


def shrink(db: sqlite3.Connection, budget: Budget, limit: int = 0) -> bool:
    """Give some free pages back, at the next checkpoint. Return whether there were any to give."""
    state = read_state(db)
    excess = state.file_bytes - max(limit, state.used_bytes)
    if excess > 0:
        pages = min(math.ceil(excess / PAGE_BYTES), budget.step_bytes // (4 * PAGE_BYTES), 2048)
        budget.make_wal_room(db, 4 * pages * PAGE_BYTES)
        db.executescript(f"PRAGMA incremental_vacuum({pages})")
        if read_state(db).file_bytes >= state.file_bytes:
            raise Damaged("its list of free pages cannot be right")
    return excess > 0


def remove_dead(db: sqlite3.Connection, budget: Budget) -> bool:
    """Remove some invalidated or expired entries. Return whether there were any."""
    now = int(time.time())
    if not db.execute(HAS_DEAD_ENTRIES, (now,)).fetchone()[0]:
        return False
    select = f"SELECT id, {_SIZE} FROM entries WHERE"
    if not _remove(db, budget, f"{select} scope IN dropped"):
        budget.make_wal_room(db, 0)
        db.execute("DELETE FROM dropped")
        return _remove(db, budget, f"{select} expires <= ?", now)
    return True


def remove_named(db: sqlite3.Connection, budget: Budget, names: list[int]) -> None:
    select = f"SELECT entries.id, {_SIZE} FROM json_each(?) CROSS JOIN entries ON name = value"
    listed = json.dumps(names)
    while _remove(db, budget, select, listed):
        pass


def _evict(db: sqlite3.Connection, budget: Budget, state: State, goal: int) -> None:
    """Evict about `goal` bytes of the oldest entries, or as many as fit in one step."""
    next_id, oldest_use = db.execute(
        "SELECT (SELECT min(id) FROM entries WHERE id > ?),"
        " (SELECT CAST(min(time) AS INTEGER) FROM uses)",
        (state.horizon,),
    ).fetchone()
    if next_id is None or (oldest_use is not None and oldest_use < next_id):
        select = f"SELECT id, {_SIZE} FROM uses CROSS JOIN entries USING (id) WHERE time < ?"
        if not _remove(db, budget, f"{select} ORDER BY time, id", next_id or 2**62, goal=goal):
            raise Damaged("some of its entries cannot be found")
        return
    # Entries that have been used are passed over, at most a few thousand at a time.
    end = min(next_id + 4096, state.now if oldest_use is None else oldest_use)
    select = (
        f"SELECT id, {_SIZE} FROM entries WHERE id BETWEEN ? AND ?"
        " AND id NOT IN (SELECT id FROM uses) ORDER BY id"
    )
    if not _remove(db, budget, select, next_id, end, goal=goal, moves_horizon=True):
        if end <= state.horizon:
            raise Damaged("its entries are out of order")
        budget.make_wal_room(db, 0)
        db.execute("UPDATE state SET horizon = ?", (end,))


def _remove(
    db: sqlite3.Connection,
    budget: Budget,
    select: str,
    *parameters: object,
    goal: float = math.inf,
    moves_horizon: bool = False,
) -> bool:
    """Remove the first of the selected rows, as many as fit in a step. Return False if none."""
    entries = read_state(db).entries
    room = budget.value_bytes(entries)
    most = min(room // 512, MAX_ROWS)
    (rows,) = db.execute(
        f"SELECT json_group_array(json_array(id, size)) FROM ({select} LIMIT {most})", parameters
    ).fetchone()
    ids: list[int] = []
    changes = 0
    for row_id, size in json.loads(rows):
        # Removing a row on its own may also rebalance the pages on either side of it.
        follows = ids and row_id == ids[-1] + 1
        change = 2 * min(size + 64, PAGE_BYTES) if follows else 3 * PAGE_BYTES
        if ids and (goal <= 0 or changes + change > room):
            break
        ids.append(row_id)
        changes, goal = changes + change, goal - size
    if not ids:
        return False
    budget.make_wal_room(db, changes + budget.name_changes(entries, len(ids)))
    with transaction(db):
        if not delete_ids(db, ids):
            raise Damaged("an index names entries that it does not have")
        if moves_horizon:
            db.execute("UPDATE state SET horizon = ?", (ids[-1],))
    return True


def delete_ids(db: sqlite3.Connection, ids: list[int]) -> int:
    """Return how many there were. Requires: a transaction."""
    listed, chosen = (json.dumps(ids),), "id IN (SELECT value FROM json_each(?))"
    count = db.execute(f"DELETE FROM entries WHERE {chosen}", listed).rowcount
    db.execute(f"DELETE FROM uses WHERE {chosen}", listed)
    db.execute("UPDATE state SET entries = entries - ?", (count,))
    return count

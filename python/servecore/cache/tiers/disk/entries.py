"""Reads and writes the sealed values, a batch to a statement."""

import errno
import functools
import itertools
import json
import os
import sqlite3
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from servecore.cache.tiers.disk import eviction
from servecore.cache.tiers.disk.budget import MAX_ROWS, Budget, transaction
from servecore.cache.tiers.disk.database import Database
from servecore.cache.tiers.disk.folder import Folder, size_of
from servecore.cache.tiers.disk.invalidation_log import Query, records_after
from servecore.cache.tiers.disk.schema import PAGE_BYTES, random_id
from servecore.cache.tiers.sealing import ALL, Scope
from servecore.cache.tiers.write_queue import Batch, Put

_SCOPE_ID = "SELECT id FROM scopes WHERE model = ? AND version = ? AND function = ?"
_ONE = f"SELECT CAST(sealed AS BLOB) FROM entries WHERE name = ? AND +scope = ({_SCOPE_ID})"
_MANY = f"FROM json_each(?) CROSS JOIN entries ON name = value WHERE +scope = ({_SCOPE_ID})"
_EACH = f"SELECT CAST(sealed AS BLOB) {_MANY}"
# Before 3.37, group_concat ends its result at the first zero byte.
_JOINED = (
    f"SELECT CAST(group_concat(sealed, '') AS BLOB) {_MANY}"
    if sqlite3.sqlite_version_info >= (3, 37)
    else _EACH
)
_ROW_OVERHEAD_BYTES = 128
_ROWS_PER_STATEMENT = 1024  # more would be copied into newly mapped memory, which is slow
_FREE_BYTES = 1 << 20  # is left on the file system, so that an invalidation can still be recorded

Groups = dict[tuple[Scope, int | None], dict[int, bytes]]  # by scope and expiry


def one_reader(database: Database) -> Callable[[tuple[int, ...]], list[Any]]:
    """Return a function that takes a name followed by its scope, and returns what `read` would."""
    return functools.partial(database.read, _ONE)


def read(database: Database, names: list[int], scope: Scope) -> list[tuple[bytes | None]]:
    """Return the values that the names have. A row may hold many of them, end to end."""
    if len(names) == 1:
        return database.read(_ONE, (names[0], *scope))
    parameters = str(names), *scope  # a list of integers prints as JSON
    try:
        return database.read(_JOINED, parameters)
    except sqlite3.DataError:  # together they are over SQLite's limit of 1 GB for one value
        return database.read(_EACH, parameters)


def read_queued(database: Database, puts: Batch) -> list[tuple[bytes | None]]:
    """Return, as `read` does, the values of queued puts that will be written."""
    groups, _ = _current(database.read, puts)
    return [(sealed,) for values in groups.values() for sealed in values.values()]


def write(
    db: sqlite3.Connection,
    folder: Folder,
    budget: Budget,
    batch: Batch,
    before_eviction: Callable[[], None],
) -> int:
    """Store a batch, and return how many values were lost. Requires: `Database.writing`."""
    groups, lost = _current(lambda *query: db.execute(*query).fetchall(), batch)
    for part in _parts(groups, budget.value_bytes(eviction.read_state(db).entries) // 3):
        _insert(db, folder, budget, part, before_eviction)
    return lost


def _current(query: Query, batch: Batch) -> tuple[Groups, int]:
    """Leave out the values that were invalidated or deleted since they were put.

    Also return how many were left out because the log can no longer tell.
    """
    later = {
        position: records_after(query, position) for position in {put.log_position for put in batch}
    }
    invalidated = {at: {r.name for r in later[at] or () if not r.key} for at in later}
    deleted = {at: {r.name for r in later[at] or () if r.key} for at in later}
    groups: Groups = defaultdict(dict)
    lost = 0
    for put in batch:
        values, position = put.values, put.log_position
        if later[position] is None:
            lost += len(values)
        elif invalidated[position].isdisjoint((ALL, *put.scope)):
            if deleted[position]:
                values = {name: values[name] for name in values if name not in deleted[position]}
            groups[put.scope, _expiry(put)].update(values)
    return {group: values for group, values in groups.items() if values}, lost


def _parts(groups: Groups, max_bytes: int) -> Iterator[Groups]:
    """Split the values among transactions. One that is larger than `max_bytes` goes alone."""
    total = sum(map(len, groups.values()))
    if total <= MAX_ROWS and sum(map(_bytes_of, groups.values())) <= max_bytes:
        yield from [groups] if total else []
        return
    part: Groups = defaultdict(dict)
    rows = size = 0
    for group, values in groups.items():
        for name, sealed in values.items():
            if rows and (rows == MAX_ROWS or size + len(sealed) > max_bytes):
                yield part
                part, rows, size = defaultdict(dict), 0, 0
            part[group][name] = sealed
            rows, size = rows + 1, size + len(sealed)
    yield part


def _bytes_of(values: dict[int, bytes]) -> int:
    return sum(map(len, values.values()))


def _expiry(put: Put) -> int | None:
    """It is rounded up by as much as an eighth of the TTL, so that a batch has few groups."""
    if not put.ttl_ns:
        return None
    unit = 1 << (put.ttl_ns // 16_000_000_000).bit_length()
    return (int(time.time() + put.ttl_ns / 1e9) // unit + 1) * unit


def _insert(
    db: sqlite3.Connection,
    folder: Folder,
    budget: Budget,
    groups: Groups,
    before_eviction: Callable[[], None],
) -> None:
    names = [name for values in groups.values() for name in values]
    size = sum(map(_bytes_of, groups.values()))
    # A value wastes at most as much again, or a page, whichever is less.
    growth = min(2 * size, size + size // 256 + len(names) * PAGE_BYTES)
    growth += len(names) * _ROW_OVERHEAD_BYTES
    eviction.remove_named(db, budget, names)
    state = eviction.read_state(db)
    changes = growth + budget.name_changes(state.entries, len(names))
    limit = budget.database_bytes(changes)
    _check_free_space(folder, changes + growth)
    if state.used_bytes + growth > limit:
        before_eviction()
    state = eviction.make_room(db, folder, budget, growth, limit)
    budget.make_wal_room(db, changes)
    with transaction(db):
        last_id = state.now
        for (scope, expires), values in groups.items():
            scope_id, items = _scope_id(db, scope), iter(values.items())
            while some := dict(itertools.islice(items, _ROWS_PER_STATEMENT)):
                _insert_group(db, last_id + 1, scope_id, expires, some)
                last_id += len(some)
        db.execute("UPDATE state SET entries = entries + ?", (len(names),))


def _insert_group(
    db: sqlite3.Connection,
    first_id: int,
    scope_id: int,
    expires: int | None,
    values: dict[int, bytes],
) -> None:
    """The values travel as one blob. Each has one number for its start and its size in there."""
    sizes = list(map(len, values.values()))
    starts = itertools.accumulate(sizes, initial=1)
    places = [start << 32 | size for start, size in zip(starts, sizes, strict=False)]
    listed = json.dumps(dict(zip(values, places, strict=True)))
    # An entry that is given no id gets the largest one plus one, so only the first needs one.
    db.execute(
        "INSERT INTO entries SELECT CASE WHEN value >> 32 = 1 THEN ? END, key, ?, ?,"
        " substr(?, value >> 32, value & 0xFFFFFFFF) FROM json_each(?)",
        (first_id, scope_id, expires, b"".join(values.values()), listed),
    )


def _scope_id(db: sqlite3.Connection, scope: Scope) -> int:
    if found := db.execute(_SCOPE_ID, scope).fetchone():
        return found[0]  # type: ignore[no-any-return]
    scope_id = random_id()
    if scope_id % 256 == 0:  # now and then, since it reads every scope
        db.execute(
            "DELETE FROM scopes WHERE NOT EXISTS (SELECT 1 FROM entries WHERE scope = scopes.id)"
        )
    db.execute("INSERT INTO scopes VALUES (?, ?, ?, ?)", (*scope, scope_id))
    return scope_id


def _check_free_space(folder: Folder, needed: int) -> None:
    """What is in the WAL may not be in the database yet, so it needs room too."""
    disk = os.statvfs(folder.path)
    if disk.f_blocks and disk.f_bavail * disk.f_frsize < needed + size_of(folder.wal) + _FREE_BYTES:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

"""The database's tables. A change to them needs a new format, and a migration from this one.

entries      The sealed values. Ids rise, so they also tell the time at which entries were written.
             `expires` is in seconds since 1970, rounded up: it is only for finding what to remove.
scopes       The model, version and function of entries. An entry is served only while its scope is
             listed here. Ids are random, so a damaged entry does not fall into another scope.
dropped      The scopes that were invalidated, until their entries are removed.
uses         For each entry that has been used, the latest entry's id at the time.
log          The latest invalidations and deletions, for processes to replay in their memory. Its
             numbers are consecutive from a random start, so no two databases have the same ones.
undelivered  The invalidations and deletions that a fleet's Redis has not taken yet.
state        One row. Every entry up to `horizon` is in `uses`. `tokens` is the last that was seen
             of a fleet's invalidations.
"""

import secrets
import sqlite3

from servecore.cache.tiers.disk.folder import FORMAT, Damaged, Folder
from servecore.cache.tiers.sealing import ALL, derive

# Nine rows of 384 floats fill a page of this size. A page of 4 KiB would have room for only two.
PAGE_BYTES = 16384

_APPLICATION_ID = int.from_bytes(b"scdc")
_STATEMENTS = (
    "CREATE TABLE entries (id INTEGER PRIMARY KEY, name INTEGER, scope INTEGER, expires INTEGER,"
    " sealed BLOB)",
    "CREATE UNIQUE INDEX entries_by_name ON entries (name)",
    "CREATE INDEX entries_by_scope ON entries (scope)",
    "CREATE INDEX entries_by_expiry ON entries (expires) WHERE expires IS NOT NULL",
    "CREATE TABLE scopes (model INTEGER, version INTEGER, function INTEGER, id INTEGER,"
    " PRIMARY KEY (model, version, function)) WITHOUT ROWID",
    "CREATE TABLE dropped (scope INTEGER PRIMARY KEY)",
    "CREATE TABLE uses (id INTEGER PRIMARY KEY, time INTEGER)",
    "CREATE INDEX uses_by_time ON uses (time)",
    "CREATE TABLE log (number INTEGER PRIMARY KEY, name INTEGER, key BLOB)",
    "CREATE TABLE undelivered (id INTEGER PRIMARY KEY, name INTEGER, is_deletion INTEGER)",
    "CREATE TABLE state (secret_id BLOB, size INTEGER, entries INTEGER, horizon INTEGER,"
    " tokens TEXT)",
)


class Empty(Exception):
    """The database has no tables: it is being made, or its maker was killed."""


def create(db: sqlite3.Connection, secret: bytes, size: int) -> None:
    db.execute(f"PRAGMA page_size = {PAGE_BYTES}")
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.execute("PRAGMA journal_mode = WAL")
    db.execute("BEGIN IMMEDIATE")
    db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
    db.execute(f"PRAGMA user_version = {FORMAT}")
    for statement in _STATEMENTS:
        db.execute(statement)
    db.execute("INSERT INTO log VALUES (?, ?, NULL)", (random_id(), ALL))
    db.execute("INSERT INTO state VALUES (?, ?, 0, 0, '{}')", (_secret_id(secret), size))
    db.execute("COMMIT")


def verify(db: sqlite3.Connection, folder: Folder, secret: bytes) -> None:
    """Raise unless the database has these tables, and was written with this secret."""
    try:
        if db.execute("PRAGMA application_id").fetchone() == (_APPLICATION_ID,):
            folder.refuse_newer(db.execute("PRAGMA user_version").fetchone()[0] % 256)
        (found,) = db.execute("SELECT group_concat(sql, ';') FROM sqlite_master").fetchone()
        if found is None:
            raise Empty("the database has no tables")
        if not {each.encode() for each in _STATEMENTS} <= set(found.split(b";")):
            raise Damaged("its tables are not as they were made")
        if db.execute("SELECT secret_id FROM state").fetchall() != [(_secret_id(secret),)]:
            raise Damaged("its secret is lost")
    except sqlite3.OperationalError as error:
        if error.sqlite_errorcode == sqlite3.SQLITE_ERROR:  # as opposed to an error of the disk
            raise Damaged(str(error)) from None
        raise


def random_id() -> int:
    return secrets.randbits(62) + 1


def _secret_id(secret: bytes) -> bytes:
    return derive(secret, "disk", 8)

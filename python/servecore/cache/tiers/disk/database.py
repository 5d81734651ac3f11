"""One process's connections to a folder's database, which may be deleted or replaced at any time.

A statement gives up the GIL and takes it back for each row that it reads or writes, and a busy
thread makes it wait 5 ms each time. So many rows always travel as one parameter, or as one result.
"""

import contextlib
import os
import sqlite3
import sysconfig
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from servecore.cache.tiers.disk import schema
from servecore.cache.tiers.disk.folder import Damaged, Folder, private_opener
from servecore.cache.tiers.disk.locks import in_use
from servecore.errors import InvalidConfig

# Each connection's page cache. A reader is used only while those before it are busy.
_WRITER_CACHE_KIB = 32768
_READER_CACHE_KIB = (32768, 2048, 2048, 2048)
_BUSY_SECONDS = 5
# A connection stays open until its statements are freed. Without a GIL, a statement that another
# thread made is freed at some later time, which may be after a fork.
_CACHED_STATEMENTS = 0 if sysconfig.get_config_var("Py_GIL_DISABLED") else 128
_DAMAGE_CODES = {
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_NOTADB,
    sqlite3.SQLITE_CONSTRAINT,
    sqlite3.SQLITE_MISMATCH,
}


class Removed(OSError):
    """The database that was open is no longer in the folder."""


# What a failing disk or a damaged file can raise. SQLite's messages may quote damaged text.
FAILURES = (sqlite3.Error, OSError, UnicodeDecodeError, Damaged, schema.Empty, InvalidConfig)


def is_damage(error: BaseException) -> bool:
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    return isinstance(error, Damaged | UnicodeDecodeError) or code in _DAMAGE_CODES


class _Connection:
    """It connects when it is used. `lock` guards the rest."""

    __slots__ = ("cache_kib", "db", "file_id", "lock")

    def __init__(self, cache_kib: int) -> None:
        self.cache_kib, self.lock = cache_kib, threading.Lock()
        self.db: sqlite3.Connection | None = None
        self.file_id: tuple[int, int] | None = None

    def close(self) -> None:
        db, file_id, self.db, self.file_id = self.db, self.file_id, None, None
        if db is not None:
            with in_use.lock:
                in_use.remove(file_id)
                db.close()


class Database:
    def __init__(self, folder: Folder, secret: bytes) -> None:
        self.folder, self._secret = folder, secret
        self.file_id: tuple[int, int] | None = None  # None unless it is open
        self._damaged_id: tuple[int, int] | None = None
        self._writer = _Connection(_WRITER_CACHE_KIB)
        self._readers = [_Connection(cache_kib) for cache_kib in _READER_CACHE_KIB]
        with _forking:
            _databases.add(self)

    def open(self) -> None:
        """Open the database that is in the folder now. It changes nothing, and takes no lock."""
        self._check_secret(self.folder.read_secret())
        file_id = self.folder.database_id()
        if file_id is not None and file_id == self._damaged_id:
            raise Damaged("it has not been set aside yet")
        with self._readers[0].lock:
            self._connect(self._readers[0], file_id)
        self.file_id = file_id

    def repair(self, size: int, timeout: float) -> str | None:
        """Make what is missing, and open it. Return the cause if a database was set aside."""
        self._check_secret(self.folder.ensure_secret(self._secret, timeout))
        with self.folder.lock.held(timeout, urgent=True), self._writer.lock:
            try:
                self.open()  # another process may have repaired it
                return None
            except FAILURES as error:
                damage = str(error) if is_damage(error) else None
                if damage is None and not isinstance(error, Removed | schema.Empty):
                    raise
            if damage is not None or self.folder.database_id() is None:
                self.folder.set_aside()
                self._damaged_id = None
                open(self.folder.database, "xb", opener=private_opener).close()
            with contextlib.closing(self._new_connection()) as db:
                schema.create(db, self._secret, size)
            self.open()
            return damage

    def check_in_place(self, file_id: tuple[int, int] | None) -> None:
        if file_id is None or self.folder.database_id() != file_id:
            raise Removed("it was deleted or replaced")

    def abandon(self, file_id: tuple[int, int] | None, *, is_damaged: bool) -> None:
        """Stop using a file, if it is still the one that is open."""
        if file_id is not None and file_id == self.file_id:
            self.file_id = None
            if is_damaged:
                self._damaged_id = file_id
            self._disconnect(wait=False)

    def read(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        for reader in self._readers:
            if not reader.lock.locked():
                break
        with reader.lock:
            db = reader.db
            if db is None or reader.file_id != self.file_id:
                db = self._connect(reader, self.file_id)
            return db.execute(sql, parameters).fetchall()

    @contextlib.contextmanager
    def writing(self, timeout: float, *, urgent: bool) -> Iterator[sqlite3.Connection]:
        """Yield a connection, while no other thread or process can write."""
        self.check_in_place(self.file_id)
        with self.folder.lock.held(timeout, urgent=urgent), self._writer.lock:
            self.check_in_place(self.file_id)
            db = self._writer.db
            if db is None or self._writer.file_id != self.file_id:
                db = self._connect(self._writer, self.file_id)
            yield db

    def close(self) -> None:
        self.file_id = None
        self._disconnect(wait=True)

    def _check_secret(self, found: bytes) -> None:
        if found != self._secret:
            raise InvalidConfig(
                f"the disk cache in {self.folder.path} has keys that were made with another "
                "secret. With remote=, a folder must be first used with that same secret=. If the "
                "folder was made anew, open the cache again, after Cache.unlink if it is shared."
            )

    def _connect(
        self, connection: _Connection, file_id: tuple[int, int] | None
    ) -> sqlite3.Connection:
        connection.close()
        self.check_in_place(file_id)
        with in_use.lock, contextlib.ExitStack() as on_failure:
            db = on_failure.enter_context(contextlib.closing(self._new_connection()))
            schema.verify(db, self.folder, self._secret)
            db.executescript(
                f"PRAGMA cache_size = -{connection.cache_kib}; PRAGMA synchronous = NORMAL;"
                "PRAGMA temp_store = MEMORY; PRAGMA secure_delete = OFF;"
                "PRAGMA wal_autocheckpoint = 0; PRAGMA cell_size_check = ON;"
            )
            self.check_in_place(file_id)
            on_failure.pop_all()
            in_use.add(file_id, self.folder.database, self.folder.shm)
            connection.db, connection.file_id = db, file_id
        return db

    def _new_connection(self) -> sqlite3.Connection:
        db = sqlite3.connect(
            f"{self.folder.database.as_uri()}?mode=rw",
            timeout=_BUSY_SECONDS,
            isolation_level=None,
            check_same_thread=False,
            cached_statements=_CACHED_STATEMENTS,
            uri=True,
        )
        db.text_factory = bytes
        return db

    def _connections(self) -> list[_Connection]:
        return [self._writer, *self._readers]  # in the order in which their locks nest

    def _disconnect(self, *, wait: bool) -> None:
        for connection in self._connections():
            if connection.lock.acquire(timeout=_BUSY_SECONDS if wait else 0):
                try:
                    connection.close()
                finally:
                    connection.lock.release()


# SQLite keeps a process's file locks in global state. A child that inherited it would believe that
# it holds its parent's locks, even on a new connection. So every connection closes for a fork.
_databases: weakref.WeakSet[Database] = weakref.WeakSet()
_forking = threading.Lock()
_held = contextlib.ExitStack()


def _before_fork() -> None:
    _forking.acquire()
    for database in list(_databases):
        for connection in database._connections():
            _held.enter_context(connection.lock)
            connection.close()


def _after_fork() -> None:
    _held.close()
    _forking.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)

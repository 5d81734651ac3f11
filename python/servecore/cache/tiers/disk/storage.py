"""A disk tier's database, kept open: it is made, repaired and reported on here.

An operation that fails raises `DiskError`, once the cause has been logged and, if the database was
damaged, it has been set aside.
"""

import contextlib
import logging
import math
import sqlite3
import time
from collections.abc import Iterator

from servecore.cache.tiers.disk import eviction, invalidation_log
from servecore.cache.tiers.disk.budget import Budget, checkpoint
from servecore.cache.tiers.disk.database import FAILURES, Database, Removed, is_damage
from servecore.cache.tiers.disk.folder import Folder, size_of
from servecore.cache.tiers.disk.invalidation_log import Record
from servecore.cache.tiers.disk.locks import LOCK_SECONDS
from servecore.errors import DiskError, InvalidConfig

_BRIEF_LOCK_SECONDS = 0.5
_LOG_SECONDS = 600  # each kind of trouble is logged at most this often
_REMAKE_SECONDS = 1.0  # making a folder again at once could fail the command that is deleting it

log = logging.getLogger("servecore.disk")


class Storage:
    def __init__(self, path: str, secret: bytes, size: int) -> None:
        self.folder = Folder(path)
        self.database, self.budget = Database(self.folder, secret), Budget(self.folder, size)
        self.is_failing = False  # the last attempt to open or to write failed
        self.is_cut_off = False  # the folder was made anew with another secret
        self._logged_at: dict[str, float] = {}
        self._remake_at = 0.0

    def start(self) -> None:
        """Open the database, and fit it to the size. Only a refusal of the folder is raised."""
        try:
            self.open(repair=True)
            stated = self.database.read("SELECT size FROM state")
            if stated != [(self.budget.size,)] or self.folder.used_bytes() > self.budget.size:
                self._resize()
        except InvalidConfig:
            raise
        except DiskError:
            pass
        except FAILURES as error:
            self.fail(error, self.database.file_id)

    def open(self, *, repair: bool, timeout: float = LOCK_SECONDS) -> None:
        """Open the database that is in the folder now. Raises one of FAILURES, and logs none.

        With `repair`, it makes what is missing and sets aside what is damaged.
        """
        try:
            self.database.open()
        except FAILURES:
            if not repair:
                raise
            if damage := self.database.repair(self.budget.size, timeout):
                self._warn_of_damage(damage)
        self.is_failing = self.is_cut_off = False

    def follow_folder(self, *, repair: bool, urgent: bool = False) -> None:
        """Open the database again if it was replaced, or if it could not be opened before."""
        if (file_id := self.database.file_id) is not None:
            try:
                return self.database.check_in_place(file_id)
            except OSError as error:
                self.fail(error, file_id)
        repair = repair and (urgent or time.monotonic() >= self._remake_at)
        try:
            self.open(repair=repair, timeout=LOCK_SECONDS if urgent else _BRIEF_LOCK_SECONDS)
        except FAILURES as error:
            if isinstance(error, InvalidConfig):
                self.is_cut_off = True
                self.warn("cut off", f"can no longer be used by this process: {error}")
            self.fail(error, None)
            raise self._failed(error) from error

    @contextlib.contextmanager
    def reading(self) -> Iterator[Database]:
        file_id = self.database.file_id
        try:
            yield self.database
        except FAILURES as error:
            self.fail(error, file_id)
            raise self._failed(error) from error

    @contextlib.contextmanager
    def writing(self, *, urgent: bool = False) -> Iterator[sqlite3.Connection]:
        """After a failure, only an `urgent` caller waits long for a writer that has stopped."""
        timeout = _BRIEF_LOCK_SECONDS if self.is_failing and not urgent else LOCK_SECONDS
        with self.reading() as database, database.writing(timeout, urgent=urgent) as db:
            yield db

    def append(self, records: list[Record], *, may_retry: bool = True) -> bool:
        """See `invalidation_log.append`. A database that turns out to be damaged is replaced."""
        self.follow_folder(repair=True, urgent=True)
        file_id = self.database.file_id
        try:
            with self.writing(urgent=True) as db:
                return invalidation_log.append(db, self.budget, records)
        except DiskError:
            if not may_retry or self.database.file_id == file_id:
                raise
        return self.append(records, may_retry=False)

    def sweep(self, seconds: float = math.inf) -> None:
        """Remove invalidated and expired entries, and give their room back if it is a lot."""
        deadline = time.monotonic() + seconds
        with self.reading() as database:
            if database.read(eviction.HAS_DEAD_ENTRIES, (int(time.time()),)) == [(0,)]:
                return
        is_shrinking = False
        while time.monotonic() < deadline or is_shrinking:
            with self.writing() as db:
                if not is_shrinking and eviction.remove_dead(db, self.budget):
                    continue
                state = eviction.read_state(db)
                is_shrinking |= state.used_bytes < state.file_bytes // 2
                if not is_shrinking:
                    return
                if not eviction.shrink(db, self.budget):
                    return checkpoint(db)

    def count_entries(self) -> int:
        with self.reading() as database:
            ((count,),) = database.read(
                "SELECT ifnull(max(entries), 0) - (SELECT count(*) FROM entries"
                " WHERE scope IN dropped) FROM state"
            )
        return max(int(count), 0)

    def fail(self, error: BaseException, file_id: tuple[int, int] | None) -> None:
        """Deal with an error from the file that was open when the operation began."""
        database = self.database
        if file_id != database.file_id or (file_id is None and self.is_failing):
            return  # it has been dealt with
        self.is_failing = True
        is_gone = False
        with contextlib.suppress(OSError):
            is_gone = file_id is not None and self.folder.database_id() != file_id
        if is_gone:
            database.abandon(file_id, is_damaged=False)
            self._remake_at = time.monotonic() + _REMAKE_SECONDS
            self.warn("removed", "was deleted or replaced, and its entries will be computed again")
        elif is_damage(error):
            database.abandon(file_id, is_damaged=True)
            self._warn_of_damage(str(error))
            with contextlib.suppress(*FAILURES):
                self.open(repair=True, timeout=_BRIEF_LOCK_SECONDS)
        elif not isinstance(error, Removed):
            self.warn("failing", f"is failing, so some answers will be computed again: {error}")

    def warn(self, kind: str, what: str) -> None:
        if time.monotonic() - self._logged_at.get(kind, -math.inf) > _LOG_SECONDS:
            self._logged_at[kind] = time.monotonic()
            log.warning("the disk cache in %s %s", self.folder.path, what)

    def _resize(self) -> None:
        # While the file is too large anyway, the steps may be as large as its old size allowed.
        steps = Budget(self.folder, max(self.budget.size, size_of(self.folder.database)))
        with self.writing() as db:
            eviction.make_room(db, self.folder, steps, 0, self.budget.database_bytes(0))
            db.execute("UPDATE state SET size = ?", (self.budget.size,))
            checkpoint(db)

    def _warn_of_damage(self, cause: str) -> None:
        self.warn("damaged", f"is damaged, and is set aside as {self.folder.damaged.name}: {cause}")

    def _failed(self, error: BaseException) -> DiskError:
        return DiskError(f"cannot use the disk cache in {self.folder.path}: {error}")

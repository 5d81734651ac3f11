"""The disk tier of one cache."""

import contextlib
import sqlite3
import time
from typing import TYPE_CHECKING, Any

from servecore import _core
from servecore._core import CallSite, Key, TierLookup
from servecore.cache.stats import DiskStats
from servecore.cache.tiers.disk import entries, eviction, invalidation_log
from servecore.cache.tiers.disk.database import FAILURES
from servecore.cache.tiers.disk.fleet import Fleet
from servecore.cache.tiers.disk.folder import size_of
from servecore.cache.tiers.disk.invalidation_log import Record
from servecore.cache.tiers.disk.locks import LOCK_SECONDS
from servecore.cache.tiers.disk.settings import Disk
from servecore.cache.tiers.disk.storage import Storage, log
from servecore.cache.tiers.sealing import ALL, NO_TOKENS_DIGEST, new_codec
from servecore.cache.tiers.tier import Jobs, Tier
from servecore.cache.tiers.write_queue import Batch, QueueLimits
from servecore.errors import DiskError

if TYPE_CHECKING:
    from servecore.cache.tiers.redis.tier import RedisTier

_QUEUE_BYTES = 32 << 20
_PAUSE_SECONDS = 0.05
_STALL_SECONDS = LOCK_SECONDS + 10  # a disk that writes nothing for this long is failing
_POLLS_PER_SYNC = 4
_UPKEEP_SECONDS = 1.0
_MANY_USES = 4096
_ROOMY_USES_SECONDS = 60


class DiskTier(Tier):
    log = log

    def __init__(
        self,
        owner: object,
        store: _core.Store,
        settings: Disk,
        *,
        ttl: float | None,
        redis: "RedisTier | None",
    ) -> None:
        self._settings = settings
        self._storage = storage = Storage(settings.path, store.secret(), settings.size)
        self.fleet = Fleet(storage, redis)
        queue_bytes = min(_QUEUE_BYTES, settings.size // 4)
        limits = QueueLimits(
            size=queue_bytes,
            batch_writes=8000,
            batch_bytes=queue_bytes // 2,
            pause=_PAUSE_SECONDS,
        )
        super().__init__(owner, store, new_codec(store, store.secret(), ttl), limits)
        self.max_size = storage.budget.max_value_bytes
        # Records that the disk has failed to take. It is not read until it has them.
        self._pending: dict[Record, None] = {}
        self._position = 0  # the store's, when this process last checked which database is there
        self._unswept: set[int] = set()
        self._next_uses_at = time.monotonic()
        self._read_one = entries.one_reader(storage.database)
        storage.start()
        self._poll()
        with contextlib.suppress(DiskError):
            self.fleet.resend()
        self._start()

    def get(self, key: Key, site: CallSite | None) -> Any:
        """Return the response, or the key itself. `fetch` deals with all that is unusual."""
        if not (self.fleet.has_tokens or self._pending or self._write_queue.queued_bytes):
            try:
                found = self._codec.look_up_one(
                    key, site, self._position, self._read_one, NO_TOKENS_DIGEST
                )
                if found is not NotImplemented:
                    return found
            except FAILURES:
                pass
        return self.fetch([key]).response(key, site)

    def write(
        self,
        keys: list[Key],
        encodings: list[bytes],
        ttl_ns: int,
        cost_ns: int,
        position: int | None = None,
    ) -> bool:
        """`position` is the store's position in the log when the responses were last current."""
        queue = self._write_queue
        position = self._store.log_position() if position is None else position
        if not (scope := _core.valid_scope(self._store, keys[0])):
            return False
        digest = self.fleet.digest(scope)
        if digest is None or self._pending or not (queue.has_room() or self._is_worth_waiting()):
            queue.count_dropped(len(keys))
        elif _core.valid_scope(self._store, keys[0]):
            sealed = self._codec.seal(keys, encodings, ttl_ns, cost_ns, digest)
            queue.add(sealed, scope, ttl_ns, position)
            return not self._storage.is_failing
        return False

    def is_full(self) -> bool:
        """Whether callers should wait before they make more writes."""
        return not self._write_queue.has_room() and self._is_worth_waiting()

    def wait_for_room(self) -> None:
        while self.is_full():
            self._write_queue.wait_for_room(_PAUSE_SECONDS)

    async def async_wait_for_room(self) -> None:
        import asyncio  # here, to keep `import servecore` quick

        while self.is_full():
            await asyncio.sleep(0.005)

    def delete(self, key: Key) -> bool:
        if not _core.valid_scope(self._store, key):
            return False
        name = self._codec.name(key)
        was_queued = False
        if queued := self._write_queue.find([name]):
            with contextlib.suppress(DiskError), self._storage.reading() as database:
                was_queued = bool(entries.read_queued(database, queued))
        return self._append(Record(name, _core.portable_key(self._store, key))) or was_queued

    def invalidate(self, name: int | None) -> None:
        self._append(Record(ALL if name is None else name))
        with contextlib.suppress(DiskError):
            self._storage.sweep(_UPKEEP_SECONDS)  # the background does the rest

    def flush(self, timeout: float) -> bool:
        drained = self._write_queue.drain(timeout)
        with contextlib.suppress(DiskError):
            if self._pending:
                self._append()
            if not self._storage.is_failing:
                self.fleet.save()
                self._save_uses()
        return drained and not self._pending

    def finish_writes(self) -> None:
        self._write_queue.wait_until_written(self._is_worth_waiting)
        super().finish_writes()
        if self._pending:
            self._storage.warn("lost", "could not record an invalidation, so it has old answers")

    def stats(self) -> DiskStats:
        storage, count = self._storage, 0
        with contextlib.suppress(DiskError):
            count = storage.count_entries()
        return DiskStats(
            healthy=not storage.is_failing and not self._pending,
            capacity=storage.budget.size,
            used_bytes=storage.folder.used_bytes(),
            entries=count,
            **self._counts(),
        )

    def _read(self, lookup: TierLookup) -> None:
        if lookup.log_position() != self._position:  # another process of a shared store moved it
            self._poll()
        if not (scope := lookup.scope()):
            return
        if (digest := self.fleet.digest(scope)) is None or not lookup.scope():
            return
        storage, names = self._storage, lookup.names()
        if self._pending:
            return lookup.count_errors(len(names))
        # The queue comes first: a value leaves it only once it is in the database.
        queued = self._write_queue.find(names) if self._write_queue.queued_bytes else None
        file_id = storage.database.file_id
        try:
            rows = entries.read_queued(storage.database, queued) if queued else []
            rows += entries.read(storage.database, names, scope)
        except FAILURES as error:
            lookup.count_errors(len(names))
            return storage.fail(error, file_id)
        for (values,) in rows:
            if values is not None and (damaged := lookup.open_all(values, digest)):
                lookup.count_errors(damaged)
                storage.warn("damaged", "has damaged entries, which will be computed again")

    def _is_worth_waiting(self) -> bool:
        others_idle_for = time.monotonic() - self._storage.folder.lock.progress_at
        if min(self._write_queue.stalled_for(), others_idle_for) > _STALL_SECONDS:
            self._storage.warn("failing", f"has taken no writes for {_STALL_SECONDS:g} s")
            return False
        return not self._storage.is_failing and not self._stopped.is_set()

    def _write_batch(self, batch: Batch) -> int:
        storage = self._storage
        try:
            storage.follow_folder(repair=True)
            self._poll()
            with storage.writing() as db:
                lost = entries.write(
                    db, storage.folder, storage.budget, batch, lambda: self._note_uses(db)
                )
        except DiskError:
            return sum(len(put.values) for put in batch)
        storage.is_failing = False
        return lost

    def _too_large(self) -> str:
        return f"Disk(size=) allows an entry {self.max_size}, so it is not written to the disk"

    def _append(self, *records: Record) -> bool:
        listed = [*self._pending.copy(), *records]
        try:
            found = self._storage.append(listed)
        except DiskError as error:
            self._pending.update(dict.fromkeys(records))
            raise DiskError(
                f"{error}. The change will be retried. Until flush() returns True, other "
                "processes, and a cache that is shared with them, may still give the old answers."
            ) from error.__cause__
        for record in listed:
            self._pending.pop(record, None)
        self._poll()
        return found

    def _poll(self) -> None:
        """Replay in memory what has been invalidated and deleted on the disk.

        It times out if a stopped process holds a shared store's lock. The next poll tries again.
        """
        with contextlib.suppress(DiskError, TimeoutError):
            self._storage.follow_folder(repair=False)
            self.fleet.load_tokens()
            with self._storage.reading() as database:
                start = self._store.log_position()
                records = invalidation_log.records_after(database.read, start)
                end = invalidation_log.last_position(database.read) if records is None else 0
            if records is None:
                self._replay(start, end, Record(ALL))
            for position, record in enumerate(records or (), start):
                self._replay(position, position + 1, record)
            self._position = end or start + len(records or ())
        if self._storage.is_cut_off and (start := self._store.log_position()):
            with contextlib.suppress(TimeoutError):
                self._replay(start, 0, Record(ALL))  # the rest of the old log can never be replayed
                self._position = 0

    def _replay(self, start: int, end: int, record: Record) -> None:
        if record.key:
            _core.replay_deletion(self._store, start, end, record.key)
            return
        name = None if record.name == ALL else record.name
        with self.fleet.local_change():
            if _core.replay_invalidation(self._store, start, end, name):
                self._unswept.add(record.name)

    def _are_uses_due(self) -> bool:
        """Any write empties every reader's page cache, so uses wait while eviction is far off."""
        is_roomy = size_of(self._storage.folder.database) < self._settings.size // 4
        return time.monotonic() >= self._next_uses_at + _ROOMY_USES_SECONDS * is_roomy

    def _save_uses(self) -> None:
        if names := self._codec.take_used_names():
            with self._storage.writing() as db:
                self._note_uses(db, names)

    def _note_uses(self, db: sqlite3.Connection, names: list[int] | None = None) -> None:
        """Under heavy traffic, this takes at most a twentieth of a core."""
        if names is None:
            names = self._codec.take_used_names() if time.monotonic() >= self._next_uses_at else []
        started = time.thread_time()
        if names:
            eviction.note_uses(db, self._storage.budget, names)
            pause = 20 * (time.thread_time() - started) if len(names) > _MANY_USES else 0
            self._next_uses_at = time.monotonic() + pause

    def _upkeep(self) -> None:
        if self._close_if_abandoned():
            return
        while self._unswept:
            name = self._unswept.pop()
            self._store.sweep(None if name == ALL else name)
        with contextlib.suppress(DiskError):
            if self._pending:
                self._append()
            self.fleet.save()
            if self._are_uses_due():
                self._save_uses()
            self._storage.sweep(_UPKEEP_SECONDS / 2)

    def _jobs(self) -> Jobs:
        return {
            "write": (self._write_queue.send_batch, 0),
            "poll": (self._poll, self._settings.sync_seconds / _POLLS_PER_SYNC),
            "upkeep": (self._upkeep, _UPKEEP_SECONDS),
        }

    def _disconnect(self) -> None:
        self._storage.database.close()

    def _restart_in_child(self) -> None:
        self.fleet.after_fork()
        super()._restart_in_child()

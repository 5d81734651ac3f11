"""A cache's remote tier: lookups after a local miss, and the threads that do the rest.

A key's name on the server leaves out invalidations, so a new answer replaces a stale one. The
value says which invalidations its writer had seen, and only a reader that agrees takes it.
"""

import atexit
import hashlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from servecore import _core
from servecore._core import CallSite, Key
from servecore.cache.size import parse_size
from servecore.cache.stats import RemoteStats
from servecore.cache.tiers.redis.epochs import Epochs
from servecore.cache.tiers.redis.invalidation_state import ALL, Board
from servecore.cache.tiers.redis.node import log
from servecore.cache.tiers.redis.servers import Servers
from servecore.cache.tiers.redis.settings import Redis
from servecore.cache.tiers.redis.writer import Writer
from servecore.cache.tiers.sealing import Sealer, Value

_POLLS_PER_SYNC = 4
_MEND_SECONDS = 0.25
_CLOSE_SECONDS = 5
_ASYNC_THREADS = 8
_NO_TOKEN = bytes(16)

_open_tiers: weakref.WeakSet["Tier"] = weakref.WeakSet()


class Place(NamedTuple):
    name: bytes
    era: bytes


class Tier:
    def __init__(
        self,
        owner: object,
        store: _core.Store,
        settings: Redis,
        secret: bytes,
        *,
        ttl: float | None,
        board_offset: int | None,
    ) -> None:
        """The tier stops by itself once `owner` is collected."""
        self._owner, self._store, self._settings = weakref.ref(owner), store, settings
        self._default_ttl_ns = 0 if ttl is None or ttl > 4e9 else max(int(ttl * 1e9), 1)
        self._sealer = Sealer(secret, settings.prefix)
        self._servers = Servers(settings)
        self._board = Board(store, offset=board_offset)
        self._epochs = Epochs(store, self._board, self._servers, self._sealer.epochs_name)
        self._writer = Writer(
            self._servers,
            self._sealer,
            size=parse_size(settings.queue_size),
            max_ttl=settings.max_ttl,
        )
        self._servers.connect(self._sealer.epochs_name)
        _logging_errors(self._epochs.sync)
        self._start()
        _open_tiers.add(self)

    def get(self, key: Key, site: CallSite | None = None) -> Any:
        """Return the response for a key whose miss is counted, or else the key."""
        return self._response(key, self.fetch([key]), site)

    async def async_get(self, key: Key, site: CallSite | None = None) -> Any:
        return self._response(key, await self.async_fetch([key]), site)

    def fetch(self, keys: list[Key]) -> dict[Key, Value]:
        """Return the values that the server has, each with the TTL that is left."""
        self._lookups += len(keys)
        return self._fetch(keys)

    def _fetch(self, keys: list[Key]) -> dict[Key, Value]:
        places = {key: place for key in keys if (place := self._place_to_read(key))}
        if not places:
            return {}
        started = time.monotonic_ns()
        # In this order, a value that is replaced in between can only get too short a life.
        replies = self._servers.run(
            [(verb, place.name) for place in places.values() for verb in (b"PTTL", b"GET")]
        )
        elapsed = time.monotonic_ns() - started
        found = {}
        for (key, place), left_ms, sealed in zip(
            places.items(), replies[::2], replies[1::2], strict=True
        ):
            if sealed is None:
                continue
            value = self._sealer.open(place.name, sealed)
            if value is None or type(left_ms) is not int:
                self.count_unreadable(key)
            elif value.era == place.era:
                left_ns = min(left_ms * 1_000_000 - elapsed, value.ttl_ns)
                if not value.ttl_ns or left_ns > 0:
                    ttl_ns = left_ns if value.ttl_ns else self._default_ttl_ns
                    found[key] = Value(value.encoding, ttl_ns, value.cost_ns, value.era)
        _core.count_lookup_time(self._store, keys[0], elapsed)
        return found

    async def async_fetch(self, keys: list[Key]) -> dict[Key, Value]:
        import asyncio  # slow to import, and loaded already wherever this runs

        self._lookups += len(keys)
        if not any(map(self._place_to_read, keys)):
            return {}
        deadline = time.monotonic() + self._settings.timeout

        def fetch_unless_late() -> dict[Key, Value]:
            return self._fetch(keys) if time.monotonic() < deadline else {}

        try:
            job = self._threads.submit(fetch_unless_late)
        except RuntimeError:  # the cache was closed, or the interpreter is exiting
            return {}
        return await asyncio.wrap_future(job)

    def keep(self, key: Key, value: Value, site: CallSite | None, misses: int = 1) -> None:
        """Store a value that proved readable, and count the misses that it answers as hits."""
        _core.adopt(self._store, key, value.encoding, value.ttl_ns, value.cost_ns, misses)
        self._hits += 1
        if site is not None:
            site.count_as_hits(misses)

    def count_unreadable(self, key: Key) -> None:
        self._errors += 1
        _core.count_error(self._store, key)

    def place_for(self, key: Key, size: int) -> Place | None:
        """Return where to write a response, or None if it is not worth encoding."""
        place = self._place(key) if self._writer.has_room(size) else None
        if place is None and _core.live_scope(self._store, key, None):
            self._writer.count_dropped()
        return place

    def write(self, place: Place, encoding: bytes, ttl_ns: int, cost_ns: int) -> None:
        self._writer.add(place.name, Value(encoding, ttl_ns, cost_ns, place.era))

    def delete(self, key: Key) -> bool:
        if not (scope := _core.live_scope(self._store, key, None)):
            return False
        deleted = self._writer.delete(self._sealer.name(_core.portable_key(self._store, key)))
        if deleted is None:  # too many to remember, so the whole version goes
            self.invalidate(scope[1])
        return bool(deleted)

    def invalidate(self, name: int | None) -> None:
        self._board.invalidate([ALL if name is None else name])
        _logging_errors(self._epochs.sync)

    def flush(self, timeout: float) -> bool:
        drained = self._writer.drain(timeout)
        self._writer.retry_deletions()
        if self._board.read().pending:
            _logging_errors(self._epochs.sync)
        return drained and not self._writer.doomed and not self._board.read().pending

    def stats(self) -> RemoteStats:
        return RemoteStats(
            connected=self._is_in_step() and self._servers.are_healthy(),
            hits=self._hits,
            misses=self._lookups - self._hits,
            errors=self._errors,
            writes=self._writer.written,
            dropped_writes=self._writer.dropped,
            queued_bytes=self._writer.queued_bytes,
        )

    def close(self) -> None:
        if self._stopped.is_set():
            return
        self.flush(_CLOSE_SECONDS)
        self._stopped.set()
        _open_tiers.discard(self)
        self._writer.stop()
        self._threads.shutdown(wait=False)
        for thread in self._background:
            if thread is not threading.current_thread():
                thread.join(_CLOSE_SECONDS)
        self._servers.disconnect()

    def _response(self, key: Key, found: dict[Key, Value], site: CallSite | None) -> Any:
        for value in found.values():
            try:
                response = _core.decode(value.encoding)
            except Exception:  # such as a class or a GPU that this host does not have
                self.count_unreadable(key)
            else:
                self.keep(key, value, site)
                return response
        return key

    def _is_in_step(self) -> bool:
        return time.monotonic() - self._epochs.synced_at < self._settings.sync_seconds

    def _place_to_read(self, key: Key) -> Place | None:
        place = self._place(key) if self._is_in_step() else None
        return None if place is None or place.name in self._writer.doomed else place

    def _place(self, key: Key) -> Place | None:
        """None if the key is dead, its server is failing, or the board cannot vouch for it."""
        state = self._board.state
        if state.epoch != self._store.latest_epoch() or state.pending:
            state = self._board.read()
        if state.pending or state.epoch < 0 or ALL not in (tokens := state.tokens):
            return None
        if not (scope := _core.live_scope(self._store, key, state.epoch)):
            return None
        name = self._sealer.name(_core.portable_key(self._store, key))
        if self._servers.owner(name).is_failing:
            return None
        seen = b"".join([tokens.get(part, _NO_TOKEN) for part in (ALL, *scope)])
        return Place(name, hashlib.blake2b(seen, digest_size=16).digest())

    def _start(self) -> None:
        self._lookups = self._hits = self._errors = 0
        self._stopped = threading.Event()
        self._threads = ThreadPoolExecutor(_ASYNC_THREADS, "servecore-remote-get")
        poll_seconds = self._settings.sync_seconds / _POLLS_PER_SYNC
        jobs: dict[str, Callable[[], None]] = {
            "write": lambda: self._repeat(self._writer.run, 0),
            "poll": lambda: self._repeat(self._epochs.sync, poll_seconds),
            "mend": lambda: self._repeat(self._mend, min(poll_seconds, _MEND_SECONDS)),
        }
        self._background = [
            threading.Thread(target=job, name=f"servecore-remote-{name}", daemon=True)
            for name, job in jobs.items()
        ]
        for thread in self._background:
            thread.start()

    def _repeat(self, job: Callable[[], None], pause: float) -> None:
        while not self._stopped.wait(pause):
            _logging_errors(job)

    def _mend(self) -> None:
        if self._owner() is None:
            return self.close()
        self._servers.mend()
        self._writer.retry_deletions()

    def _restart_in_child(self) -> None:
        self._servers.disconnect()
        self._board.after_fork()
        self._epochs.after_fork()
        self._writer.reset()
        self._start()


def _logging_errors(job: Callable[[], None]) -> None:
    try:
        job()
    except TimeoutError:  # a stopped process holds the shared store; lookups count that
        pass
    except Exception:
        log.exception("the remote cache's upkeep failed, and will be tried again")


def _restart_all() -> None:
    for tier in list(_open_tiers):
        tier._restart_in_child()


def _close_all() -> None:
    for tier in list(_open_tiers):
        tier.close()


os.register_at_fork(after_in_child=_restart_all)
atexit.register(_close_all)

"""The Redis tier of one cache: lookups after a local miss, and the background threads.

An entry's name on the server does not depend on invalidations, so a new answer overwrites a stale
one. Instead, each value carries a digest of the invalidation tokens that its writer had seen. A
reader accepts the value only if its own tokens give the same digest.
"""

import atexit
import hashlib
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from servecore import _core
from servecore._core import Key
from servecore.cache.size import parse_size
from servecore.cache.stats import RemoteStats
from servecore.cache.tiers.redis.invalidation_state import ALL, InvalidationTracker
from servecore.cache.tiers.redis.invalidation_sync import InvalidationSync
from servecore.cache.tiers.redis.node import log
from servecore.cache.tiers.redis.servers import Servers, is_failure
from servecore.cache.tiers.redis.settings import Redis
from servecore.cache.tiers.sealing import Sealer, TierValue
from servecore.cache.tiers.tier import Tier
from servecore.cache.tiers.write_queue import WriteQueue

_POLLS_PER_SYNC = 4
_RECOVERY_SECONDS = 0.25
_CLOSE_SECONDS = 5
_ASYNC_THREADS = 8
_NO_TOKEN = bytes(16)

_open_tiers: weakref.WeakSet["RedisTier"] = weakref.WeakSet()


class RemoteKey(NamedTuple):
    """Where a key's entry is on the server, and the digest that a current value must carry."""

    name: bytes
    tokens_digest: bytes


class RedisTier(Tier):
    def __init__(
        self,
        owner: object,
        store: _core.Store,
        settings: Redis,
        secret: bytes,
        *,
        ttl: float | None,
        invalidations_offset: int | None,
    ) -> None:
        """`owner` is the cache. The tier closes itself once the cache is garbage collected."""
        super().__init__(store)
        self._owner, self._settings = weakref.ref(owner), settings
        self._default_ttl_ns = 0 if ttl is None or ttl > 4e9 else max(int(ttl * 1e9), 1)
        self._sealer = Sealer(secret, settings.prefix)
        self._servers = Servers(settings)
        self._tracker = InvalidationTracker(store, offset=invalidations_offset)
        self._invalidation_sync = InvalidationSync(
            self._tracker, self._servers, self._sealer.invalidations_name
        )
        self._write_queue = WriteQueue(
            self._servers,
            self._sealer,
            size=parse_size(settings.queue_size),
            max_ttl=settings.max_ttl,
        )
        self._servers.connect(self._sealer.invalidations_name)
        _run_and_log_errors(self._invalidation_sync.sync)
        self._start()
        _open_tiers.add(self)

    def fetch(self, keys: list[Key]) -> dict[Key, TierValue]:
        self._lookups.add(len(keys))
        return self._fetch(keys)

    def _fetch(self, keys: list[Key]) -> dict[Key, TierValue]:
        remote_keys = {
            key: remote_key for key in keys if (remote_key := self._readable_remote_key(key))
        }
        if not remote_keys:
            return {}
        started = time.monotonic_ns()
        # The TTL is read first. If the value is replaced between the two commands, the new
        # value gets the old one's remaining TTL, and never more than its own.
        replies = self._servers.run(
            [
                (verb, remote_key.name)
                for remote_key in remote_keys.values()
                for verb in (b"PTTL", b"GET")
            ]
        )
        elapsed = time.monotonic_ns() - started
        found = {}
        for (key, remote_key), left_ms, sealed in zip(
            remote_keys.items(), replies[::2], replies[1::2], strict=True
        ):
            if sealed is None:
                continue
            value = self._sealer.open(remote_key.name, sealed)
            if is_failure(sealed) or is_failure(left_ms):
                self.count_unreadable(key)  # the node has logged its failure
            elif value is None or type(left_ms) is not int:
                self.count_unreadable(key, "its value in Redis is damaged, or of another format")
            elif value.tokens_digest == remote_key.tokens_digest:
                left_ns = min(left_ms * 1_000_000 - elapsed, value.ttl_ns)
                if not value.ttl_ns or left_ns > 0:
                    ttl_ns = left_ns if value.ttl_ns else self._default_ttl_ns
                    found[key] = TierValue(
                        value.encoding, ttl_ns, value.cost_ns, value.tokens_digest
                    )
        _core.count_lookup_time(self._store, keys[0], elapsed)
        return found

    async def async_fetch(self, keys: list[Key]) -> dict[Key, TierValue]:
        import asyncio  # here, to keep `import servecore` quick

        self._lookups.add(len(keys))
        if not any(map(self._readable_remote_key, keys)):
            return {}
        deadline = time.monotonic() + self._settings.timeout

        def fetch_unless_late() -> dict[Key, TierValue]:
            return self._fetch(keys) if time.monotonic() < deadline else {}

        try:
            job = self._fetch_pool.submit(fetch_unless_late)
        except RuntimeError:  # the cache was closed, or the interpreter is exiting
            return {}
        return await asyncio.wrap_future(job)

    def remote_key_for(self, key: Key, size: int) -> RemoteKey | None:
        """Return where to write a response of `size` bytes, or None if it would be dropped.

        The extension calls this before it encodes the response for `write`.
        """
        remote_key = self._remote_key(key) if self._write_queue.has_room(size) else None
        if remote_key is None and _core.valid_scope(self._store, key, None):
            self._write_queue.count_dropped()
            if size > (limit := self._write_queue.max_write_size):
                cause = f"it takes {size} bytes, and Redis(queue_size=) has room for {limit}"
                _core.log_too_large(self._store, key, f"{cause}, so it is not sent to Redis")
        return remote_key

    def write(self, remote_key: RemoteKey, encoding: bytes, ttl_ns: int, cost_ns: int) -> None:
        self._write_queue.add(
            remote_key.name, TierValue(encoding, ttl_ns, cost_ns, remote_key.tokens_digest)
        )

    def delete(self, key: Key) -> bool:
        if not (scope := _core.valid_scope(self._store, key, None)):
            return False
        deleted = self._write_queue.delete(self._sealer.name(_core.portable_key(self._store, key)))
        if deleted is None:  # too many deletions are pending, so invalidate the key's version
            self.invalidate(scope[1])
        return bool(deleted)

    def invalidate(self, name: int | None) -> None:
        self._tracker.invalidate([ALL if name is None else name])
        _run_and_log_errors(self._invalidation_sync.sync)

    def flush(self, timeout: float) -> bool:
        drained = self._write_queue.drain(timeout)
        self._write_queue.retry_deletions()
        if self._tracker.read().pending:
            _run_and_log_errors(self._invalidation_sync.sync)
        return (
            drained and not self._write_queue.pending_deletions and not self._tracker.read().pending
        )

    def stats(self) -> RemoteStats:
        hits = self._hits.value  # before the lookups, so that the misses are never negative
        return RemoteStats(
            connected=self._is_synced() and self._servers.are_healthy(),
            hits=hits,
            misses=self._lookups.value - hits,
            errors=self._errors.value,
            writes=self._write_queue.written,
            dropped_writes=self._write_queue.dropped,
            queued_bytes=self._write_queue.queued_bytes,
        )

    def close(self) -> None:
        if self._stopped.is_set():
            return
        self.flush(_CLOSE_SECONDS)
        self._stopped.set()
        _open_tiers.discard(self)
        self._write_queue.stop()
        self._fetch_pool.shutdown(wait=False)
        for thread in self._background:
            if thread is not threading.current_thread():
                thread.join(_CLOSE_SECONDS)
        self._servers.disconnect()

    def _is_synced(self) -> bool:
        """Whether this host has read the server's invalidations within `sync_seconds`."""
        return time.monotonic() - self._invalidation_sync.synced_at < self._settings.sync_seconds

    def _readable_remote_key(self, key: Key) -> RemoteKey | None:
        remote_key = self._remote_key(key) if self._is_synced() else None
        return (
            None
            if remote_key is None or remote_key.name in self._write_queue.pending_deletions
            else remote_key
        )

    def _remote_key(self, key: Key) -> RemoteKey | None:
        """Return None if the key was invalidated, its node is failing, or our tokens are stale."""
        state = self._tracker.state
        if state.epoch != self._store.latest_epoch() or state.pending:
            state = self._tracker.read()
        if state.pending or state.epoch < 0 or ALL not in (tokens := state.tokens):
            return None
        if not (scope := _core.valid_scope(self._store, key, state.epoch)):
            return None
        name = self._sealer.name(_core.portable_key(self._store, key))
        if self._servers.owner(name).is_failing:
            return None
        seen = b"".join([tokens.get(part, _NO_TOKEN) for part in (ALL, *scope)])
        return RemoteKey(name, hashlib.blake2b(seen, digest_size=16).digest())

    def _start(self) -> None:
        self._stopped = threading.Event()
        self._fetch_pool = ThreadPoolExecutor(_ASYNC_THREADS, "servecore-remote-get")
        poll_seconds = self._settings.sync_seconds / _POLLS_PER_SYNC
        jobs: dict[str, Callable[[], None]] = {
            "write": lambda: self._repeat(self._write, 0),
            "poll": lambda: self._repeat(self._invalidation_sync.sync, poll_seconds),
            "sweep": lambda: self._repeat(
                self._tracker.sweep, min(poll_seconds, _RECOVERY_SECONDS)
            ),
            "recover": lambda: self._repeat(self._recover, min(poll_seconds, _RECOVERY_SECONDS)),
        }
        self._background = [
            threading.Thread(target=job, name=f"servecore-remote-{name}", daemon=True)
            for name, job in jobs.items()
        ]
        for thread in self._background:
            thread.start()

    def _repeat(self, job: Callable[[], None], pause: float) -> None:
        while not self._stopped.wait(pause):
            _run_and_log_errors(job)

    def _write(self) -> None:
        while self._write_queue.send_batch():
            self._invalidation_sync.restore_copies()  # it is writes that make the server evict

    def _recover(self) -> None:
        if self._owner() is None:
            return self.close()
        self._servers.recover()
        self._write_queue.retry_deletions()

    def _restart_in_child(self) -> None:
        self._servers.disconnect()
        self._tracker.after_fork()
        self._invalidation_sync.after_fork()
        self._write_queue.reset()
        self._reset_counts()
        self._start()


def _run_and_log_errors(job: Callable[[], None]) -> None:
    try:
        job()
    except TimeoutError:  # a stopped process holds the shared store's lock; the job is retried
        pass
    except Exception:
        log.exception("a background task of the remote cache failed, and will be tried again")


def _restart_all() -> None:
    for tier in list(_open_tiers):
        tier._restart_in_child()


def _close_all() -> None:
    for tier in list(_open_tiers):
        tier.close()


os.register_at_fork(after_in_child=_restart_all)
atexit.register(_close_all)

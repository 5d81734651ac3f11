"""The Redis tier of one cache.

An entry's name on the server does not depend on invalidations, so a new answer overwrites a stale
one. Instead, each value carries a digest of the invalidation tokens that its writer had seen. A
reader accepts the value only if its own tokens give the same digest.

Deletions do not queue. A deletion cancels any queued write of the same name and goes to the server
at once, so that an earlier write can never bring a deleted entry back.
"""

import itertools
import time

from servecore import _core
from servecore._core import Key, TierLookup
from servecore.cache.size import parse_size
from servecore.cache.stats import RemoteStats
from servecore.cache.tiers.redis.invalidation_state import InvalidationTracker
from servecore.cache.tiers.redis.invalidation_sync import InvalidationSync
from servecore.cache.tiers.redis.node import log
from servecore.cache.tiers.redis.servers import Servers, is_failure
from servecore.cache.tiers.redis.settings import Redis
from servecore.cache.tiers.sealing import ALL, Scope, derive, new_codec, tokens_digest
from servecore.cache.tiers.tier import Jobs, Tier
from servecore.cache.tiers.write_queue import OVERHEAD_BYTES, Batch, QueueLimits

_POLLS_PER_SYNC = 4
_RECOVERY_SECONDS = 0.25
_MAX_PENDING_DELETIONS = 4096

Removal = tuple[int, bool]  # a name, and whether it is that of a deleted entry


class RedisTier(Tier):
    log = log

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
        queue_size = parse_size(settings.queue_size)
        limits = QueueLimits(size=queue_size, batch_writes=256, batch_bytes=1 << 20)
        super().__init__(owner, store, new_codec(store, secret, ttl), limits)
        self.max_size = queue_size - OVERHEAD_BYTES - _core.SEALED_HEADER_BYTES
        self._settings, self._async_timeout = settings, settings.timeout
        self._prefix = f"{settings.prefix}:{derive(secret, 'fleet', 6).hex()}:".encode()
        self._servers = Servers(settings)
        self.tracker = InvalidationTracker(store, offset=invalidations_offset)
        invalidations_name = self._prefix + b"epochs"
        self._invalidation_sync = InvalidationSync(self.tracker, self._servers, invalidations_name)
        # Names whose deletion failed and will be retried. Lookups must skip them until then.
        self._pending_deletions: set[int] = set()
        self._servers.connect(invalidations_name)
        self._run_and_log_errors(self._invalidation_sync.sync)
        self._start()

    def write(self, keys: list[Key], encodings: list[bytes], ttl_ns: int, cost_ns: int) -> bool:
        queue = self._write_queue
        if not (scope := _core.valid_scope(self._store, keys[0])):
            return False
        digest = self._tokens_digest(scope)
        if digest is None or not _core.valid_scope(self._store, keys[0]):
            queue.count_dropped(len(keys))
            return False
        for key, encoding in zip(keys, encodings, strict=True):
            is_failing = self._servers.owner(self._address(self._codec.name(key))).is_failing
            if is_failing or not queue.has_room(len(encoding) + _core.SEALED_HEADER_BYTES):
                queue.count_dropped(1)
            else:
                sealed = self._codec.seal([key], [encoding], ttl_ns, cost_ns, digest)
                queue.add(sealed, scope, ttl_ns, 0)
        return False

    def delete(self, key: Key) -> bool:
        if not (scope := _core.valid_scope(self._store, key)):
            return False
        was_queued = self._write_queue.cancel(name := self._codec.name(key))
        with self._write_queue.sending:
            (existed,) = self._servers.delete_many([self._address(name)])
            if existed is not None:
                return was_queued or existed
            if len(self._pending_deletions) < _MAX_PENDING_DELETIONS:
                self._pending_deletions.add(name)
                return was_queued
        self.invalidate(scope[1])  # too many deletions are pending, so the key's version goes
        return False

    def invalidate(self, name: int | None) -> None:
        self.tracker.invalidate([ALL if name is None else name])
        self._run_and_log_errors(self._invalidation_sync.sync)

    def flush(self, timeout: float) -> bool:
        drained = self._write_queue.drain(timeout)
        self._retry_deletions()
        if self.tracker.read().pending:
            self._run_and_log_errors(self._invalidation_sync.sync)
        return drained and not self._pending_deletions and not self.tracker.read().pending

    def undelivered(self) -> set[Removal]:
        invalidated = {(name, False) for name in self.tracker.read().pending}
        return invalidated | {(name, True) for name in self._pending_deletions.copy()}

    def resend(self, removals: set[Removal]) -> None:
        """Take over the removals that an earlier process could not deliver."""
        self._pending_deletions.update(name for name, is_deletion in removals if is_deletion)
        if names := [n for n, is_deletion in removals if not is_deletion and ALL <= n < 2**32]:
            self.tracker.invalidate(names)
        if removals:
            self.flush(0)

    def stats(self) -> RemoteStats:
        connected = self._is_synced() and self._servers.are_healthy()
        return RemoteStats(connected=connected, **self._counts())

    def _read(self, lookup: TierLookup) -> None:
        digest, addresses = self._readable(lookup)
        if not addresses:
            return
        started = time.monotonic_ns()
        # The TTL is read first. If the value is replaced between the two commands, the new
        # value gets the old one's remaining TTL, and never more than its own.
        replies = self._servers.run(
            [(verb, address) for address in addresses.values() for verb in (b"PTTL", b"GET")]
        )
        elapsed = time.monotonic_ns() - started
        for index, left_ms, sealed in zip(addresses, replies[::2], replies[1::2], strict=True):
            if sealed is None:
                continue
            if is_failure(sealed) or is_failure(left_ms):
                lookup.count_errors(1)  # the node has logged its failure
                continue
            if type(sealed) is not bytes or type(left_ms) is not int:
                sealed, left_ms = b"", 0
            left_ns = min(left_ms * 1_000_000 - elapsed, 2**62)
            if damaged := lookup.open(index, sealed, digest, left_ns):
                lookup.count_errors(damaged)
                lookup.log_unreadable("its value in Redis is damaged, or of another format")

    def _may_answer(self, lookup: TierLookup) -> bool:
        return bool(self._readable(lookup)[1])

    def _readable(self, lookup: TierLookup) -> tuple[bytes, dict[int, bytes]]:
        """Return the digest that a current value must carry, and each key's address by index."""
        scope = lookup.scope() if self._is_synced() else None
        digest = self._tokens_digest(scope) if scope else None
        if digest is None or not lookup.scope():
            return b"", {}
        return digest, {
            index: address
            for index, name in enumerate(lookup.names())
            if name not in self._pending_deletions
            and not self._servers.owner(address := self._address(name)).is_failing
        }

    def _tokens_digest(self, scope: Scope) -> bytes | None:
        """Return None if our tokens are stale. Check afterwards that the key is still valid."""
        state = self.tracker.state
        if state.epoch != self._store.latest_epoch() or state.pending:
            state = self.tracker.read()
        if state.pending or state.epoch != self._store.latest_epoch() or ALL not in state.tokens:
            return None
        return tokens_digest(state.tokens, scope)

    def _address(self, name: int) -> bytes:
        return b"%b%016x" % (self._prefix, name % 2**64)

    def _is_synced(self) -> bool:
        """Whether this host has read the server's invalidations within `sync_seconds`."""
        return time.monotonic() - self._invalidation_sync.synced_at < self._settings.sync_seconds

    def _write_batch(self, batch: Batch) -> int:
        names: list[int] = []
        entries, max_ttl_ns = [], int(self._settings.max_ttl * 1e9)
        for put in batch:
            ttl_ns = min(put.ttl_ns or max_ttl_ns, max_ttl_ns)
            if (left_ms := (put.queued_ns + ttl_ns - time.monotonic_ns()) // 1_000_000) > 0:
                names += put.values
                entries += [(self._address(n), sealed, left_ms) for n, sealed in put.values.items()]
        results = self._servers.set_many(entries) if entries else []
        self._pending_deletions.difference_update(itertools.compress(names, results))
        return sum(len(put.values) for put in batch) - sum(results)

    def _too_large(self) -> str:
        return f"Redis(queue_size=) has room for {self.max_size}, so it is not sent to Redis"

    def _retry_deletions(self) -> None:
        if not self._pending_deletions:
            return
        with self._write_queue.sending:
            names = list(self._pending_deletions)
            results = self._servers.delete_many(list(map(self._address, names))) if names else []
            for name, existed in zip(names, results, strict=True):
                if existed is not None:
                    self._pending_deletions.discard(name)

    def _jobs(self) -> Jobs:
        poll_seconds = self._settings.sync_seconds / _POLLS_PER_SYNC
        return {
            "write": (self._write, 0),
            "poll": (self._invalidation_sync.sync, poll_seconds),
            "sweep": (self.tracker.sweep, min(poll_seconds, _RECOVERY_SECONDS)),
            "recover": (self._recover, min(poll_seconds, _RECOVERY_SECONDS)),
        }

    def _write(self) -> None:
        while self._write_queue.send_batch():
            self._invalidation_sync.restore_copies()  # it is writes that make the server evict

    def _recover(self) -> None:
        if not self._close_if_abandoned():
            self._servers.recover()
            self._retry_deletions()

    def _disconnect(self) -> None:
        self._servers.disconnect()

    def _restart_in_child(self) -> None:
        self._servers.disconnect()
        self.tracker.after_fork()
        self._invalidation_sync.after_fork()
        super()._restart_in_child()

"""A tier's bounded queue of background writes.

Deletions do not queue. A deletion cancels any queued write of the same name and goes to the storage
at once, so that an earlier write can never bring a deleted entry back.
"""

import threading
import time
from typing import NamedTuple, Protocol

from servecore.cache.tiers.sealing import Sealer, TierValue

_OVERHEAD_BYTES = 400  # the memory that a queued write takes in addition to its encoding
_MAX_BATCH_WRITES = 256
_MAX_BATCH_BYTES = 1 << 20
_MAX_PENDING_DELETIONS = 4096


class Storage(Protocol):
    """Where a queue's writes go. The methods report failures in their results, never raising."""

    def set_many(self, entries: list[tuple[bytes, bytes, int]]) -> list[bool]:
        """Store each (name, sealed value, TTL in milliseconds), and say whether that succeeded."""

    def delete_many(self, names: list[bytes]) -> list[bool | None]:
        """Delete each name, and say whether it existed. None means that the deletion failed."""


class Write(NamedTuple):
    value: TierValue
    queued_ns: int  # the value's TTL counts from this time
    number: int  # writes are numbered in the order in which they were accepted


class WriteQueue:
    """Holds up to `size` bytes of writes, and drops any more. One thread sends them."""

    def __init__(self, storage: Storage, sealer: Sealer, *, size: int, max_ttl: float) -> None:
        self._storage, self._sealer = storage, sealer
        self.max_write_size, self._max_ttl_ns = size - _OVERHEAD_BYTES, int(max_ttl * 1e9)
        # Names whose deletion failed and will be retried. Lookups must skip them until then.
        self.pending_deletions: set[bytes] = set()
        self.reset()

    def reset(self) -> None:
        """Empty the queue. A forked child calls this, since its parent sends the queued writes."""
        self._changed = threading.Condition()
        self._sending = threading.Lock()  # keeps a deletion from overlapping a batch of writes
        self._queue: dict[bytes, Write] = {}  # oldest first
        self._batch: dict[bytes, Write] = {}  # being sent; older than everything in the queue
        self._accepted = self._reported_drops = 0
        self._stopping = False
        self.queued_bytes = self.written = self.dropped = 0

    def has_room(self, size: int) -> bool:
        return self.queued_bytes + size <= self.max_write_size

    def count_dropped(self) -> None:
        with self._changed:
            self.dropped += 1

    def add(self, name: bytes, value: TierValue) -> None:
        with self._changed:
            if self._stopping or not self.has_room(len(value.encoding)):
                self.dropped += 1
            elif (
                name not in self._queue
                or self._queue[name].value.tokens_digest != value.tokens_digest
            ):
                self._cancel(name)
                self._queue[name] = write = Write(value, time.monotonic_ns(), self._accepted)
                self.queued_bytes += _size_of(write)
                self._accepted += 1
                self._changed.notify_all()

    def delete(self, name: bytes) -> bool | None:
        """Delete a name, and return whether it was stored or queued.

        A deletion that fails is retried later. Returns None if too many are already pending.
        """
        with self._changed:
            was_queued = self._cancel(name)
        with self._sending:
            (existed,) = self._storage.delete_many([name])
            if existed is not None:
                return was_queued or existed
            if len(self.pending_deletions) >= _MAX_PENDING_DELETIONS:
                return None
            self.pending_deletions.add(name)
            return was_queued

    def retry_deletions(self) -> None:
        if not self.pending_deletions:
            return
        with self._sending:
            names = list(self.pending_deletions)
            results = self._storage.delete_many(names) if names else []
            for name, existed in zip(names, results, strict=True):
                if existed is not None:
                    self.pending_deletions.discard(name)

    def drain(self, timeout: float) -> bool:
        """Wait for the writes queued so far. Return whether all since the last drain are stored."""
        with self._changed:
            accepted = self._accepted
            drained = self._changed.wait_for(lambda: self._oldest_unfinished() >= accepted, timeout)
            reported, self._reported_drops = self._reported_drops, self.dropped
            return drained and self.dropped == reported

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def send_batch(self) -> bool:
        """Wait for writes, and send one batch. Return False once `stop` has been called."""
        if not self._wait_for_work():
            return False
        with self._sending:
            self._take_batch()
            written = 0
            try:
                written = self._send(self._batch)
            finally:
                self._finish_batch(written)
        return True

    def _oldest_unfinished(self) -> int:
        """Return the number of the oldest write that is queued or being sent."""
        unfinished = (self._batch or self._queue).values()
        return next((write.number for write in unfinished), self._accepted)

    def _wait_for_work(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._stopping)
            return not self._stopping

    def _cancel(self, name: bytes) -> bool:
        if write := self._queue.pop(name, None):
            self.queued_bytes -= _size_of(write)
            self._changed.notify_all()
        return write is not None

    def _take_batch(self) -> None:
        batch, size = self._batch, 0
        with self._changed:
            for name, write in self._queue.items():
                batch[name] = write
                size += _size_of(write)
                if size >= _MAX_BATCH_BYTES or len(batch) == _MAX_BATCH_WRITES:
                    break
            for name in batch:
                del self._queue[name]

    def _send(self, batch: dict[bytes, Write]) -> int:
        entries = []
        for name, (value, queued_ns, _) in batch.items():
            ttl_ns = min(value.ttl_ns or self._max_ttl_ns, self._max_ttl_ns)
            if (left_ms := (queued_ns + ttl_ns - time.monotonic_ns()) // 1_000_000) > 0:
                entries.append((name, self._sealer.seal(name, value), left_ms))
        results = self._storage.set_many(entries) if entries else []
        written = [entry[0] for entry, stored in zip(entries, results, strict=True) if stored]
        self.pending_deletions.difference_update(written)
        return len(written)

    def _finish_batch(self, written: int) -> None:
        with self._changed:
            batch, self._batch = self._batch, {}
            self.queued_bytes -= sum(map(_size_of, batch.values()))
            self.written += written
            self.dropped += len(batch) - written
            self._changed.notify_all()


def _size_of(write: Write) -> int:
    return len(write.value.encoding) + _OVERHEAD_BYTES

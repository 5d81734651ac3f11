"""A tier's queue of sealed values, which one background thread writes in batches."""

import dataclasses
import itertools
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from servecore.cache.tiers.sealing import Scope

OVERHEAD_BYTES = 400  # the memory that a queued write takes in addition to its value


class Put(NamedTuple):
    """What the values of one put have in common."""

    scope: Scope
    ttl_ns: int  # zero if they never expire
    log_position: int  # the store's, from before it checked that the keys were valid
    queued_ns: int  # the TTL counts from this time
    number: int  # puts are numbered in the order in which they were accepted


Batch = dict[int, tuple[bytes, Put]]  # by name, oldest first


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class QueueLimits:
    size: int
    batch_writes: int
    batch_bytes: int
    # Unless the queue is half full or someone is waiting, batches are this many seconds apart.
    pause: float = 0


class WriteQueue:
    """`add` takes whatever it is given. A tier keeps to the size by dropping or by waiting."""

    def __init__(self, write: Callable[[Batch], int], limits: QueueLimits) -> None:
        """`write` stores a batch, and returns how many of its values it could not store."""
        self._write, self._limits = write, limits
        self.reset()

    def reset(self) -> None:
        """Empty the queue. A forked child calls this, since its parent sends the queued writes."""
        self._changed = threading.Condition()
        self.sending = threading.Lock()  # held from taking a batch until it is written
        self._queue: Batch = {}
        self._batch: Batch = {}  # being written; older than everything in the queue
        self._accepted = self._wanted = self._reported_drops = 0
        self._stopping = False
        self._progress_at = time.monotonic()
        self.queued_bytes = self.written = self.dropped = 0

    def has_room(self, size: int = 0) -> bool:
        return self.queued_bytes + size + OVERHEAD_BYTES <= self._limits.size

    def stalled_for(self) -> float:
        """Return how long there have been writes to make, with none of them finished."""
        return time.monotonic() - self._progress_at if self.queued_bytes else 0

    def count_dropped(self, count: int) -> None:
        with self._changed:
            self.dropped += count

    def add(self, values: dict[int, bytes], scope: Scope, ttl_ns: int, log_position: int) -> None:
        """Queue values by name. Each replaces any queued value of its name."""
        size = sum(map(len, values.values())) + len(values) * OVERHEAD_BYTES
        with self._changed:
            if self._stopping:
                self.dropped += len(values)
                return
            for name in values.keys() & self._queue.keys():
                self.cancel(name)
            if not self.queued_bytes:
                self._progress_at = time.monotonic()
            was_empty = not self._queue
            put = Put(scope, ttl_ns, log_position, time.monotonic_ns(), self._accepted)
            self._queue.update(
                zip(values, zip(values.values(), itertools.repeat(put)), strict=True)
            )
            self.queued_bytes += size
            self._accepted += 1
            if was_empty or self._is_urgent():
                self._changed.notify_all()

    def find(self, names: list[int]) -> list[tuple[bytes, Put]]:
        """Return the values that are not written yet, the newer ones first."""
        with self._changed:
            return [
                part[name] for part in (self._queue, self._batch) for name in part.keys() & names
            ]

    def cancel(self, name: int) -> bool:
        """Remove a value, unless it is being written. Return whether it was removed."""
        with self._changed:
            if queued := self._queue.pop(name, None):
                self.queued_bytes -= len(queued[0]) + OVERHEAD_BYTES
                self._changed.notify_all()
            return queued is not None

    def wait_for_room(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.has_room() or self._stopping, timeout)

    def drain(self, timeout: float) -> bool:
        """Wait for the writes queued so far. Return whether all since the last drain are stored."""
        with self._changed:
            self._wanted = accepted = self._accepted
            self._changed.notify_all()
            drained = self._changed.wait_for(lambda: self._oldest_unfinished() >= accepted, timeout)
            reported, self._reported_drops = self._reported_drops, self.dropped
            return drained and self.dropped == reported

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def send_batch(self) -> bool:
        """Wait for writes, and send one batch. Return False once `stop` has been called."""
        with self._changed:
            if self.written:
                self._changed.wait_for(self._is_urgent, self._limits.pause)
            self._changed.wait_for(lambda: self._queue or self._stopping)
            if self._stopping:
                return False
        with self.sending:
            size = self._take_batch()
            lost = len(self._batch)
            try:
                lost = self._write(self._batch) if self._batch else 0
            finally:
                self._finish_batch(size, lost)
        return True

    def _is_urgent(self) -> bool:
        enough = min(self._limits.size // 2, self._limits.batch_bytes)
        return (
            self._stopping
            or self.queued_bytes >= enough
            or self._oldest_unfinished() < self._wanted
        )

    def _oldest_unfinished(self) -> int:
        """Return the number of the oldest put that is queued or being written."""
        for _, put in (self._batch or self._queue).values():
            return put.number
        return self._accepted

    def _take_batch(self) -> int:
        """Return its size. A value that is larger than a batch goes alone."""
        batch, size, most = self._batch, 0, self._limits.batch_bytes
        with self._changed:
            for name, queued in itertools.islice(self._queue.items(), self._limits.batch_writes):
                if (larger := size + len(queued[0]) + OVERHEAD_BYTES) > most and size:
                    break
                batch[name], size = queued, larger
            for name in batch:
                del self._queue[name]
        return size

    def _finish_batch(self, size: int, lost: int) -> None:
        with self._changed:
            self.written += len(self._batch) - lost
            self.dropped += lost
            self._batch = {}
            self.queued_bytes -= size
            self._progress_at = time.monotonic()
            self._changed.notify_all()

"""A tier's queue of sealed values, which one background thread writes in batches."""

import collections
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from servecore.cache.tiers.sealing import Scope

OVERHEAD_BYTES = 400  # the memory that a queued write takes in addition to its value


class Put(NamedTuple):
    """Values that were queued together. Once they are in a batch, they do not change."""

    values: dict[int, bytes]  # by name
    scope: Scope
    ttl_ns: int  # zero if they never expire
    log_position: int  # the store's, from before it checked that the keys were valid
    queued_ns: int  # the TTL counts from this time
    number: int  # puts are numbered in the order in which they were accepted


Batch = list[Put]  # oldest first; no two of its values have the same name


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
        self._queue: collections.deque[Put] = collections.deque()
        self._latest: dict[int, Put] = {}  # for each name that is queued or being written
        self._batch: Batch = []  # being written
        self._accepted = self._wanted = self._reported_drops = 0
        self._stopping = self._is_idle = False
        self._progress_at = time.monotonic()
        self.queued_bytes = self.written = self.dropped = 0

    def has_room(self, size: int = 0) -> bool:
        queued = self.queued_bytes if self._batch or self._queue else 0
        return queued + size + OVERHEAD_BYTES <= self._limits.size

    def stalled_for(self) -> float:
        """Return how long there have been writes to make, with none of them finished."""
        return time.monotonic() - self._progress_at if self._batch or self._queue else 0

    def count_dropped(self, count: int) -> None:
        with self._changed:
            self.dropped += count

    def add(self, values: dict[int, bytes], scope: Scope, ttl_ns: int, log_position: int) -> None:
        """Queue values by name. Each replaces any queued value of its name."""
        with self._changed:
            if self._stopping:
                self.dropped += len(values)
                return
            for name in values.keys() & self._latest.keys():
                self.cancel(name)
            if not (self._batch or self._queue):
                self._progress_at = time.monotonic()
            # Ctrl-C may come between any two lines. A number may then go unused, and `queued_bytes`
            # is too large until the queue is next empty.
            put = Put(values, scope, ttl_ns, log_position, time.monotonic_ns(), self._accepted)
            self._accepted += 1
            self.queued_bytes += _size_of(put)
            self._latest.update(dict.fromkeys(values, put))
            self._queue.append(put)
            if self._is_idle or self._is_urgent():
                self._changed.notify_all()

    def find(self, names: list[int]) -> Batch:
        """Return a put for each of the names that is not written yet, with that value alone."""
        with self._changed:
            found = [(name, self._latest[name]) for name in self._latest.keys() & names]
            return [put._replace(values={name: put.values[name]}) for name, put in found]

    def cancel(self, name: int) -> bool:
        """Remove a value, unless it is being written. Return whether it was either."""
        with self._changed:
            put = self._latest.pop(name, None)
            if put is not None and not (self._batch and put.number <= self._batch[-1].number):
                # The put itself stays in the queue, and so does its overhead.
                self.queued_bytes -= len(put.values.pop(name)) + (
                    OVERHEAD_BYTES if put.values else 0
                )
            return put is not None

    def wait_for_room(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.has_room() or self._stopping, timeout)

    def wait_until_written(self, is_worth_waiting: Callable[[], bool]) -> None:
        """Wait for the writes queued so far, for as long as that is worth it."""
        accepted = self._accepted
        while is_worth_waiting() and not self._wait_for_puts(accepted, 0.1):
            pass

    def drain(self, timeout: float) -> bool:
        """Wait for the writes queued so far. Return whether all since the last drain are stored."""
        with self._changed:
            drained = self._wait_for_puts(self._accepted, timeout)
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
            self._is_idle = True
            self._changed.wait_for(lambda: self._queue or self._stopping)
            self._is_idle = False
            if self._stopping:
                return False
        with self.sending:
            batch = self._take_batch()
            lost = count = sum(len(put.values) for put in batch)
            try:
                lost = self._write(batch) if count else 0
            finally:
                self._finish_batch(batch, count - lost, lost)
        return True

    def _wait_for_puts(self, number: int, timeout: float) -> bool:
        with self._changed:
            self._wanted = max(self._wanted, number)
            self._changed.notify_all()
            return self._changed.wait_for(lambda: not self._has_put_before(number), timeout)

    def _has_put_before(self, number: int) -> bool:
        unfinished = self._batch or self._queue
        return bool(unfinished) and unfinished[0].number < number

    def _is_urgent(self) -> bool:
        enough = min(self._limits.size // 2, self._limits.batch_bytes)
        return self._stopping or self.queued_bytes >= enough or self._has_put_before(self._wanted)

    def _take_batch(self) -> Batch:
        """The last put may take it over the limits."""
        batch = self._batch
        size, count = self._limits.batch_bytes, self._limits.batch_writes
        with self._changed:
            while self._queue and size > 0 and count > 0:
                batch.append(put := self._queue.popleft())
                size, count = size - _size_of(put), count - len(put.values)
        return batch

    def _finish_batch(self, batch: Batch, written: int, lost: int) -> None:
        with self._changed:
            latest = self._latest
            for put in batch:
                self.queued_bytes -= _size_of(put)
                for name in put.values:
                    if latest.get(name) is put:
                        del latest[name]
            self.written += written
            self.dropped += lost
            self._batch, self._progress_at = [], time.monotonic()
            if not self._queue:
                self._latest, self.queued_bytes = {}, 0
            self._changed.notify_all()


def _size_of(put: Put) -> int:
    return sum(map(len, put.values.values())) + max(len(put.values), 1) * OVERHEAD_BYTES

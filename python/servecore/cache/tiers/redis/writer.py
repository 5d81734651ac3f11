"""The bounded queue of writes to the server, and the deletions that must overtake them."""

import threading
import time
from typing import NamedTuple

from servecore.cache.tiers.redis.node import Command
from servecore.cache.tiers.redis.servers import Servers
from servecore.cache.tiers.sealing import Sealer, Value

_OVERHEAD_BYTES = 400  # of a queued write, beside its encoding
_BATCH_WRITES = 256
_BATCH_BYTES = 4 << 20
_MOST_DOOMED = 4096


class Write(NamedTuple):
    value: Value
    made_ns: int
    number: int


class Writer:
    def __init__(self, servers: Servers, sealer: Sealer, *, size: int, max_ttl: float) -> None:
        self._servers, self._sealer = servers, sealer
        self._size, self._max_ttl_ns = size, int(max_ttl * 1e9)
        self.doomed: set[bytes] = set()  # deleted here but not yet there, so not to be read
        self.reset()

    def reset(self) -> None:
        """Start empty. A forked child leaves its parent's writes to the parent."""
        self._changed = threading.Condition()
        self._sending = threading.Lock()  # so that no write is on its way during a deletion
        self._queue: dict[bytes, Write] = {}  # oldest first
        self._batch: dict[bytes, Write] = {}  # on its way, and older than the queue
        self._accepted = self._reported_drops = 0
        self._stopping = False
        self.queued_bytes = self.written = self.dropped = 0

    def has_room(self, size: int) -> bool:
        return self.queued_bytes + size + _OVERHEAD_BYTES <= self._size

    def count_dropped(self) -> None:
        with self._changed:
            self.dropped += 1

    def add(self, name: bytes, value: Value) -> None:
        with self._changed:
            if self._stopping or not self.has_room(len(value.encoding)):
                self.dropped += 1
            elif name not in self._queue or self._queue[name].value.era != value.era:
                self._cancel(name)
                self._queue[name] = write = Write(value, time.monotonic_ns(), self._accepted)
                self.queued_bytes += _size_of(write)
                self._accepted += 1
                self._changed.notify_all()

    def delete(self, name: bytes) -> bool | None:
        """Return whether the server had it. None if it cannot be told, now or later."""
        with self._changed:
            was_queued = self._cancel(name)
        with self._sending:
            (reply,) = self._servers.run([(b"DEL", name)])
            if not isinstance(reply, Exception):
                return was_queued or reply == 1
            if len(self.doomed) >= _MOST_DOOMED:
                return None
            self.doomed.add(name)
            return was_queued

    def retry_deletions(self) -> None:
        if not self.doomed:
            return
        with self._sending:
            names = list(self.doomed)
            replies = self._servers.run([(b"DEL", name) for name in names]) if names else []
            for name, reply in zip(names, replies, strict=True):
                if not isinstance(reply, Exception):
                    self.doomed.discard(name)

    def drain(self, timeout: float) -> bool:
        """Wait for the writes so far. Return whether all since the last call have arrived."""
        with self._changed:
            accepted = self._accepted
            drained = self._changed.wait_for(lambda: self._oldest() >= accepted, timeout)
            reported, self._reported_drops = self._reported_drops, self.dropped
            return drained and self.dropped == reported

    def stop(self) -> None:
        with self._changed:
            self._stopping = True
            self._changed.notify_all()

    def run(self) -> None:
        while self._wait_for_work():
            with self._sending:
                self._take()
                written = 0
                try:
                    written = self._send(self._batch)
                finally:
                    self._finish(written)

    def _oldest(self) -> int:
        """Return the number of the first write that is not finished."""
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

    def _take(self) -> None:
        batch, size = self._batch, 0
        with self._changed:
            for name, write in self._queue.items():
                batch[name] = write
                size += _size_of(write)
                if size >= _BATCH_BYTES or len(batch) == _BATCH_WRITES:
                    break
            for name in batch:
                del self._queue[name]

    def _send(self, batch: dict[bytes, Write]) -> int:
        commands: list[Command] = []
        for name, (value, made_ns, _) in batch.items():
            ttl_ns = min(value.ttl_ns or self._max_ttl_ns, self._max_ttl_ns)
            if (left_ms := (made_ns + ttl_ns - time.monotonic_ns()) // 1_000_000) > 0:
                sealed = self._sealer.seal(name, value)
                commands.append((b"SET", name, sealed, b"PX", b"%d" % left_ms))
        replies = self._servers.run(commands) if commands else []
        written = [c[1] for c, reply in zip(commands, replies, strict=True) if reply == b"OK"]
        self.doomed.difference_update(written)
        return len(written)

    def _finish(self, written: int) -> None:
        with self._changed:
            batch, self._batch = self._batch, {}
            self.queued_bytes -= sum(map(_size_of, batch.values()))
            self.written += written
            self.dropped += len(batch) - written
            self._changed.notify_all()


def _size_of(write: Write) -> int:
    return len(write.value.encoding) + _OVERHEAD_BYTES

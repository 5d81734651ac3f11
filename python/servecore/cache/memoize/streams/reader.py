"""What one caller reads after a miss: a stream that it starts or joins, or an entry after all.

A caller loses its stream if the generator fails, or if the stream drops it. It then reads another
run from the start, and goes on only if that run begins with exactly the items that it has had
already. So the items that a caller gets are always those of a single run.
"""

import hashlib
from collections.abc import Callable, Collection
from typing import Any

from servecore import _core
from servecore._core import Key
from servecore.cache.memoize.streams.buffer import Cursor
from servecore.cache.memoize.streams.call import Call, Entry
from servecore.cache.memoize.streams.stream import Stream, joinable
from servecore.cache.singleflight.flight import Flight
from servecore.cache.singleflight.rules import single_flight
from servecore.cache.singleflight.steps import Step, Steps
from servecore.errors import StreamLost

END = object()  # in place of an item
_SHARED_RUNS = 2  # after losing this many, a caller runs the generator for itself alone


class Reader:
    """Opening a stream is a `Miss`, so callers that arrive together open only one."""

    def __init__(self, call: Call, start: Callable[[Call], Stream], *, in_task: bool) -> None:
        self.result: Any = None  # the generator's return value, after `END`
        self.missing: Collection[Key] = ()
        self._call, self._start, self._in_task = call, start, in_task
        self._live: tuple[Stream, Cursor] | None = None
        self._stored: list[bytes] = []  # an entry's remaining items, the next one last
        self._runs, self._has_retried = 0, False
        self._count, self._digest = 0, hashlib.blake2b()  # of the items that the caller has had

    def next_item(self) -> Steps[Any]:
        """Return the caller's own copy of the next item, or `END`."""
        if not self._runs:
            yield from self._open()
        while isinstance(found := (yield from self._read()), Exception):
            yield from self._catch_up(found)
        if found is None:
            return END
        self._count += 1
        self._digest.update(found)
        return _core.decode(found)

    def close(self) -> Steps[None]:
        if live := self._live:
            self._live = None
            yield Step(live[0].leave, live[0].leave, live[1])

    def lead(self, flight: Flight) -> Steps[None]:
        call = self._call
        if (stream := joinable.get(call.key)) and (cursor := stream.join()):
            self._live = stream, cursor
        elif (entry := (yield from call.look_again())) is call.key:
            joinable[call.key] = self._start_stream()
        else:
            self._replay(entry)
        self.missing = ()

    def follow(self, flight: Flight, keys: list[Key]) -> None:
        """The flight has left a stream or an entry, which this caller finds by starting again."""

    def _open(self) -> Steps[None]:
        self._runs += 1
        if self._runs > _SHARED_RUNS or self._call.site.cache.closed:
            self._start_stream()
        else:
            self.missing = (self._call.key,)
            yield from single_flight(self, in_task=self._in_task)

    def _start_stream(self) -> Stream:
        stream = self._start(self._call)
        self._live = stream, stream.first
        return stream

    def _replay(self, entry: Entry) -> None:
        """Encode the entry at once, while its device tensors' stream is still current."""
        self._stored = [_core.encode(item) for item in reversed(entry[0])]
        self._stored_result = _core.encode(entry[1])

    def _read(self) -> Steps[bytes | Exception | None]:
        """Return the next encoded item, None at the end, or why the stream was lost."""
        if self._live is None:
            if self._stored:
                return self._stored.pop()
            self.result = _core.decode(self._stored_result)
            return None
        stream, cursor = self._live
        if stream.buffer.must_wait(cursor):
            yield Step(stream.wait_for_item, stream.wait_for_item, cursor)
        # Another caller's error is final only the second time, and its interrupt never is.
        error = stream.error
        is_final = cursor is stream.error_owner or (
            self._has_retried and isinstance(error, Exception)
        )
        if error is not None and not is_final:
            self._has_retried = isinstance(error, Exception)
            return error if isinstance(error, Exception) else self._lost("was interrupted")
        if (encoding := stream.buffer.read(cursor)) is not None:
            return encoding
        if cursor.position is None:
            return self._lost(cursor.why_dropped)
        if stream.result is None:
            if error is None:  # it failed just now
                return (yield from self._read())
            yield stream.raise_error
        else:
            self.result = _core.decode(stream.result)
        return None

    def _catch_up(self, reason: Exception) -> Steps[None]:
        """Open another run, and skip the items that the caller has had. Raise if they differ."""
        yield from self.close()
        yield from self._open()
        digest = hashlib.blake2b()
        for _ in range(self._count):
            found = yield from self._read()
            if isinstance(found, Exception):
                return (yield from self._catch_up(found))
            if found is None:
                break
            digest.update(found)
        if digest.digest() != self._digest.digest():
            raise reason

    def _lost(self, why: str) -> StreamLost:
        return StreamLost(
            f"cannot finish this stream of {self._call.site.spec.name}: the run that it came from "
            f"{why}, and a new run did not begin with the same {self._count} items"
        )

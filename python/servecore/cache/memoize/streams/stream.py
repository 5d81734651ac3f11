"""One run of a generator, which every caller with the same key reads.

The generator is never ahead of its fastest reader, and is closed when its last reader leaves. Only
one thread or task runs it at a time, and only that one calls `_add`, `_finish` and `_fail`.
"""

import abc
import os
import time
import weakref
from typing import Any

from servecore import _core
from servecore._core import Key
from servecore.cache.memoize.streams.buffer import Buffer, Cursor
from servecore.cache.memoize.streams.call import Call
from servecore.values.cuda_streams import Streams

# The arguments are hashed again after each item. While a stream has one reader, that may take this
# much CPU time and this share of the stream's age. Beyond that, some items go unchecked.
_CHECK_SECONDS, _CHECK_SHARE = 0.05, 0.05

# The latest stream of each key that callers may join. Only its readers keep a stream alive.
joinable: weakref.WeakValueDictionary[Key, "Stream"] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=joinable.clear)


class Stream(abc.ABC):
    def __init__(self, call: Call) -> None:
        self.buffer = Buffer(call.limit)
        self.first: Cursor = self.buffer.join()  # type: ignore[assignment]
        self.result: bytes | None = None  # the encoded return value, once there is one
        self.error: BaseException | None = None
        self.error_owner: Cursor | None = None  # the reader that would have had the error uncached
        self._call, self._generator = call, call.new_generator()
        self._started, self._check_seconds = time.monotonic(), 0.0
        self._is_shareable, self._is_closed = True, False
        self._cost = self._resumed_at = 0.0  # the time in the generator, without its readers' time
        self._cuda_streams = Streams()  # on which the generator last ran

    @abc.abstractmethod
    def wait_for_item(self, cursor: Cursor) -> Any:
        """Wait until the reader has an item to read or is dropped, or the stream has ended."""

    @abc.abstractmethod
    def _close_generator(self) -> Any: ...

    def join(self) -> Cursor | None:
        """Add a reader. Return None if it could not have the whole stream, or should not."""
        if self._time_left() <= 0:
            return None
        cursor = self.buffer.join()
        if cursor is not None and not self._check_arguments():
            return None
        return cursor

    def leave(self, cursor: Cursor) -> Any:
        """Remove a reader. The last one closes the generator, and a task must await the result."""
        with self.buffer.lock:
            self.buffer.drop(cursor, "")
            if self.buffer.cursors or self._is_closed:
                return None
            self._is_closed = self.buffer.ended = True
            self.buffer.stop_recording()
        return self._close_generator()

    def raise_error(self) -> None:
        """Raise the generator's error, without the frames that other readers added to it."""
        if self.error is not None:
            raise self.error.with_traceback(self._traceback)

    def _give_up_on(self, cursor: Cursor, why: str) -> None:
        """Drop a reader that cannot wait for the generator, and let no other join."""
        self.buffer.stop_recording()
        self.buffer.drop(cursor, why)

    def _resume(self) -> Any:
        """Return the generator, which is about to run until `_add` or `_finish`."""
        self._cuda_streams.synchronize()
        self._resumed_at = time.monotonic()
        return self._generator

    def _add(self, item: object, /) -> None:
        self._cost += time.monotonic() - self._resumed_at
        self._cuda_streams = Streams()
        buffer, encoding = self.buffer, _core.encode(item)
        if len(buffer.cursors) > 1 or self.first not in buffer.cursors or self._has_time_to_check():
            self._check_arguments()
        was_recording = buffer.is_recording
        buffer.add(encoding)
        if was_recording and buffer.size > self._call.limit:
            self._call.log_too_large(buffer.size)

    def _finish(self, result: object, /) -> None:
        """The entry is stored before the stream ends, so a new caller always finds one of them."""
        self._cost += time.monotonic() - self._resumed_at
        encoding = _core.encode(result)
        items = self.buffer.recording() if self._check_arguments() else None
        if items is not None and (ttl := self._time_left()) > 0:
            self._call.store(items, encoding, ttl, round(self._cost * 1e9))
        self.result, self.buffer.ended = encoding, True
        self.buffer.stop_recording()

    def _fail(self, error: BaseException, owner: Cursor | None) -> None:
        with self.buffer.lock:
            if not self.buffer.ended:
                self._traceback, self.error_owner = error.__traceback__, owner
                self.error, self.buffer.ended = error, True
                self.buffer.stop_recording()

    def _time_left(self) -> float:
        """The TTL counts from the start, since a slow reader may end the run at any later time."""
        return self._call.ttl - (time.monotonic() - self._started)

    def _has_time_to_check(self) -> bool:
        allowed = _CHECK_SECONDS + _CHECK_SHARE * (time.monotonic() - self._started)
        return self.buffer.is_recording and self._check_seconds < allowed

    def _check_arguments(self) -> bool:
        """Return whether the stream is still the answer for its key."""
        started = time.thread_time()
        if self._is_shareable and not self._call.is_current():
            self._stop_sharing("had its arguments or dependencies changed")
        self._check_seconds += time.thread_time() - started
        return self._is_shareable

    def _stop_sharing(self, why: str) -> None:
        """From here on, the stream is for its first caller alone, and it will not be stored."""
        with self.buffer.lock:
            self._is_shareable = False
            self.buffer.stop_recording()
            for cursor in self.buffer.cursors - {self.first}:
                self.buffer.drop(cursor, why)

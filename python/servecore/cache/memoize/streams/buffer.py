"""The encoded items of one stream, and each reader's position among them.

The items form a linked list. A reader refers to the last item that it has read, and the buffer
refers to the start only while it is recording. An item is freed once nothing can reach it.
"""

import threading

_OVERHEAD_BYTES = 128  # the memory that an item takes in addition to its encoding


class _Item:
    __slots__ = ("encoding", "end", "next")

    def __init__(self, encoding: bytes, end: int) -> None:
        self.encoding = encoding
        self.end = end  # the bytes that the stream has taken, up to and including this item
        self.next: _Item | None = None


class Cursor:
    """One reader's position. It is None once the reader has left or been dropped."""

    __slots__ = ("position", "why_dropped")

    def __init__(self, position: _Item) -> None:
        self.position: _Item | None = position
        self.why_dropped = ""


class Buffer:
    """Holds at most `limit` bytes and one item. It is thread-safe."""

    def __init__(self, limit: int) -> None:
        # Reentrant, because the garbage collector may close an abandoned reader at any point.
        self.lock = threading.RLock()
        self.cursors: set[Cursor] = set()
        self.ended = False  # no more items will be added
        self._limit = limit
        self._last = _Item(b"", 0)
        self._start: _Item | None = self._last

    @property
    def size(self) -> int:
        """The bytes that all the items so far have taken."""
        return self._last.end

    @property
    def is_recording(self) -> bool:
        return self._start is not None

    def join(self) -> Cursor | None:
        """Add a reader at the start. Return None if that is no longer possible."""
        with self.lock:
            if self._start is None or self.ended:
                return None
            self.cursors.add(cursor := Cursor(self._start))
            return cursor

    def drop(self, cursor: Cursor, why: str) -> None:
        with self.lock:
            self.cursors.discard(cursor)
            cursor.why_dropped = why  # first, since the reader looks without the lock
            cursor.position = None

    def add(self, encoding: bytes) -> None:
        """Append an item. Drop the readers that are more than the limit behind the one before."""
        with self.lock:
            previous = self._last
            self._last = _Item(encoding, previous.end + len(encoding) + _OVERHEAD_BYTES)
            previous.next = self._last
            if self._last.end <= self._limit:
                return
            self._start = None
            for cursor in list(self.cursors):
                if cursor.position and previous.end - cursor.position.end > self._limit:
                    self.drop(cursor, f"left this caller more than {self._limit} bytes behind")

    def must_wait(self, cursor: Cursor) -> bool:
        return cursor.position is self._last and not self.ended

    def read(self, cursor: Cursor) -> bytes | None:
        """Return the reader's next item, or None if there is none."""
        with self.lock:
            if cursor.position is None or (item := cursor.position.next) is None:
                return None
            cursor.position = item
            return item.encoding

    def recording(self) -> list[bytes] | None:
        """Return all the items, or None if the buffer has stopped recording."""
        if (item := self._start) is None:
            return None
        encodings = []
        while item := item.next:
            encodings.append(item.encoding)
        return encodings

    def stop_recording(self) -> None:
        self._start = None

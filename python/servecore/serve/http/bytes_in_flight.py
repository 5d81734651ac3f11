"""Bounds the large request bodies that a server holds, from their first bytes to their replies."""

from collections.abc import Callable


class BytesInFlight:
    """Counts the bytes that have arrived, and never a length that a client declares.

    At the limit, only the oldest request may go on arriving, so half-read bodies cannot all wait
    for each other. The total can therefore pass the limit by one body.
    """

    def __init__(self, limit: int) -> None:
        self._limit, self._total = limit, 0
        self._sizes: dict[object, int] = {}  # by request, oldest first
        self._paused: dict[object, Callable[[], None]] = {}

    def hold(self, request: object, size: int, resume: Callable[[], None]) -> None:
        """Note a request's size so far. If it is now paused, `resume` is called when it is not."""
        self._total += size - self._sizes.get(request, 0)
        self._sizes[request] = size
        if not self._may_grow(request):
            self._paused[request] = resume

    def is_paused(self, request: object) -> bool:
        return request in self._paused

    def release(self, request: object) -> None:
        self._total -= self._sizes.pop(request, 0)
        self._paused.pop(request, None)
        for other in [other for other in self._paused if self._may_grow(other)]:
            self._paused.pop(other)()

    def _may_grow(self, request: object) -> bool:
        return self._total < self._limit or request == next(iter(self._sizes))

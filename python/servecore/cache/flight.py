"""Computations in progress, so that callers who want the same answer share one.

Only a miss comes here. A caller never waits where that could not end: not for a flight that it is
itself part of, nor for one that needs a thread that the wait would block.
"""

import contextlib
import contextvars
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from types import TracebackType
from typing import Any

from servecore._core import Key

# Reentrant, because the garbage collector may close an abandoned leader at any point.
_lock = threading.RLock()
_flights: dict[Key, "Flight"] = {}
_blocked_threads: dict[int, "Flight"] = {}

# The flights that this code is computing, outermost first. Tasks that it starts inherit them.
_enclosing: contextvars.ContextVar[tuple["Flight", ...]] = contextvars.ContextVar(
    "servecore_flights", default=()
)


def _forget_parent() -> None:
    global _lock
    _lock = threading.RLock()
    _flights.clear()
    _blocked_threads.clear()


os.register_at_fork(after_in_child=_forget_parent)


class Flight:
    """One call of a function, which answers some keys. Its leader computes inside `with flight`.

    Once it has landed, `answers` has what it delivered and `error` says why it failed. It has
    neither if its leader was cancelled or interrupted; someone else must then take over.
    """

    def __init__(self, keys: Iterable[Key]) -> None:
        self.keys = dict.fromkeys(keys)
        self.answers: dict[Key, Any] = {}
        self.error: Exception | None = None
        self._followed = False
        self._landed = False
        self._thread = threading.get_ident()
        self._waiting_for: Counter[Flight] | None = None
        self._wakers: dict[Callable[[], object], None] = {}

    def __enter__(self) -> "Flight":
        self._token = _enclosing.set((*_enclosing.get(), self))
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()
        with _lock:
            if isinstance(error, Exception) and self._followed:
                self.error = error
            self._landed = True
            wakers, self._wakers = self._wakers, {}
        for wake in wakers:
            wake()
        try:  # noqa: SIM105  (suppress would add a tenth to a miss)
            _enclosing.reset(self._token)
        except ValueError:  # an abandoned coroutine is closed in whichever context collects it
            pass

    def close(self) -> bool:
        """Take no more followers, and return whether there are any."""
        with _lock:
            for key in self.keys:
                if _flights.get(key) is self:
                    del _flights[key]
            return self._followed

    def wait(self) -> bool:
        """Block until the flight lands. Return False at once if it never could."""
        landed = threading.Lock()
        landed.acquire()
        with self._waiting(landed.release, threading.get_ident()) as may_wait:
            if may_wait:
                landed.acquire()
        return self._landed

    async def async_wait(self) -> bool:
        """As `wait`, but lets this thread's event loop run."""
        import asyncio  # slow to import, and loaded already wherever this runs

        loop, landed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop was closed
                loop.call_soon_threadsafe(landed.set)

        with self._waiting(wake, None) as may_wait:
            if may_wait:
                await landed.wait()
        return self._landed

    @contextlib.contextmanager
    def _waiting(self, wake: Callable[[], object], blocked_thread: int | None) -> Iterator[bool]:
        """Record who waits for this flight, unless it has landed or the wait would close a loop."""
        enclosing = _enclosing.get()
        with _lock:
            may_wait = not self._landed and not self._needs(enclosing, blocked_thread)
            if may_wait:
                self._wakers[wake] = None
                for flight in enclosing:
                    flight._waiting_for = (flight._waiting_for or Counter()) + Counter([self])
                if blocked_thread is not None:
                    _blocked_threads[blocked_thread] = self
        try:
            yield may_wait
        finally:
            if may_wait:
                with _lock:
                    self._wakers.pop(wake, None)
                    for flight in enclosing:
                        flight._waiting_for = (flight._waiting_for or Counter()) - Counter([self])
                    if blocked_thread is not None:
                        _blocked_threads.pop(blocked_thread, None)

    def _needs(self, flights: tuple["Flight", ...], thread: int | None) -> bool:
        """Whether landing depends, through any chain of waits, on these flights or this thread."""
        seen, pending = set(), [self]
        while pending:
            flight = pending.pop()
            if flight._landed or flight in seen:
                continue
            if flight in flights or flight._thread == thread:
                return True
            seen.add(flight)
            pending.extend(flight._waiting_for or ())
            if blocker := _blocked_threads.get(flight._thread):
                pending.append(blocker)
        return False


def claim(keys: Iterable[Key]) -> tuple[Flight | None, dict[Flight, list[Key]]]:
    """Return a flight for the keys that nobody is computing, and the flights that have the rest.

    The caller must enter its own flight before it waits for any other, so that batches that
    overlap cannot wait for each other.
    """
    keys = list(keys)
    for flight in _enclosing.get():
        if not flight._landed and not flight.keys.keys().isdisjoint(keys):
            raise RecursionError(
                "a cached function called itself with the same arguments, and would wait for its "
                "own answer for ever"
            )
    own, others = Flight(()), dict[Flight, list[Key]]()
    with _lock:
        for key in keys:
            flight = _flights.setdefault(key, own)
            if flight is own:
                own.keys[key] = None
            else:
                flight._followed = True
                others.setdefault(flight, []).append(key)
    return own if own.keys else None, others

"""Computations in progress, so that callers who want the same answer share one.

Only a miss comes here. A caller never waits where that could not end: not for a flight that it is
itself part of, nor for one that needs a thread that the wait would block.
"""

import contextlib
import contextvars
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

from servecore._core import Key
from servecore.extras import imported

# How often a waiter checks that its leader's event loop is still running.
_CHECK_SECONDS = 0.25
# A task may need the very pool whose threads are waiting for it, so threads give up after this.
_THREAD_PATIENCE_SECONDS = 30.0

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
    for flight in (*_flights.values(), *_enclosing.get()):
        flight._landed = True
    _flights.clear()
    _blocked_threads.clear()


os.register_at_fork(after_in_child=_forget_parent)


class Flight:
    """One call of a function, which answers some keys.

    Its leader claims and computes inside `with flight`, and calls `land` again in a `finally`,
    since an exception from a signal handler may cut the first landing short.

    Once it has landed, `answers` has what it delivered and `error` says why it failed. It has
    neither if its leader was cancelled or interrupted; someone else must then take over.
    """

    def __init__(self, *, in_task: bool = False) -> None:
        self.keys: dict[Key, None] = {}
        self.answers: dict[Key, Any] = {}
        self.error: Exception | None = None
        self._followed = self._landed = False
        self._thread = threading.get_ident()
        self._loop = _running_loop() if in_task else None
        self._waiting_for: dict[object, Flight] = {}
        self._wakers: dict[Callable[[], object], None] = {}

    def __enter__(self) -> "Flight":
        self._token = _enclosing.set((*_enclosing.get(), self))
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Exception) and self.close():
            self.error, self._traceback = error, error.__traceback__
        self.land()
        try:  # noqa: SIM105  (suppress would add a tenth to a miss)
            _enclosing.reset(self._token)
        except ValueError:  # an abandoned coroutine is closed in whichever context collects it
            pass

    def claim(self, keys: Collection[Key], *, alone: bool = False) -> dict["Flight", list[Key]]:
        """Take the keys that nobody is computing, and return the flights that have the rest.

        The leader must land before it waits for those, so that overlapping batches cannot wait for
        each other. `alone` takes every key, unknown to other callers.
        """
        for flight in _enclosing.get():
            if flight.keys and not flight._landed and flight.keys.keys() <= set(keys):
                raise RecursionError(
                    "a cached function called itself with the same arguments, and would wait for "
                    "its own answer for ever"
                )
        others: dict[Flight, list[Key]] = {}
        with _lock:
            for key in keys:
                if not alone and (flight := _flights.get(key, self)) is not self:
                    flight._followed = True
                    others.setdefault(flight, []).append(key)
                    continue
                self.keys[key] = None
                if not alone:
                    _flights[key] = self
        return others

    def close(self) -> bool:
        """Take no more followers, and return whether there are any."""
        with _lock:
            for key in self.keys:
                if _flights.get(key) is self:
                    del _flights[key]
            return self._followed

    def land(self) -> None:
        if not self._landed:
            with _lock:
                self.close()
                self._landed = True
        if self._wakers:
            for wake in list(self._wakers):
                with contextlib.suppress(RuntimeError):  # woken already, or its loop was closed
                    wake()

    def raise_error(self) -> None:
        """Raise the leader's error, if it had one, without the frames that other waiters added."""
        if self.error is not None:
            raise self.error.with_traceback(self._traceback)

    def wait(self) -> bool:
        """Block until the flight lands or is given up. Return False at once if it never could."""
        landed = threading.Lock()
        landed.acquire()
        deadline = time.monotonic() + _THREAD_PATIENCE_SECONDS
        with self._waiting(landed.release, threading.get_ident()) as may_wait:
            while may_wait and not self._is_over():
                if self._loop and time.monotonic() > deadline:
                    self.close()
                    break
                landed.acquire(timeout=_CHECK_SECONDS if self._loop else -1)
        return may_wait

    async def async_wait(self) -> bool:
        """As `wait`, but lets this thread's event loop run."""
        import asyncio  # slow to import, and loaded already wherever this runs

        loop, landed = asyncio.get_running_loop(), asyncio.Event()
        period = None if self._loop in (None, loop) else _CHECK_SECONDS
        with self._waiting(lambda: loop.call_soon_threadsafe(landed.set), None) as may_wait:
            while may_wait and not self._is_over():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(period):
                        await landed.wait()
        return may_wait

    def _is_over(self) -> bool:
        if self._loop and not self._loop.is_running():
            self.close()  # its leader may never run again
            return True
        return self._landed

    @contextlib.contextmanager
    def _waiting(self, wake: Callable[[], object], blocked_thread: int | None) -> Iterator[bool]:
        """Record who waits for this flight. Yields False if the wait would close a loop."""
        enclosing = _enclosing.get()
        try:
            with _lock:
                may_wait = not self._needs(enclosing, blocked_thread)
                if may_wait:
                    self._wakers[wake] = None
                    for flight in enclosing:
                        flight._waiting_for[wake] = self
                    if blocked_thread is not None:
                        _blocked_threads[blocked_thread] = self
            yield may_wait
        finally:
            with _lock:
                self._wakers.pop(wake, None)
                for flight in enclosing:
                    flight._waiting_for.pop(wake, None)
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
            pending.extend(flight._waiting_for.values())
            if blocker := _blocked_threads.get(flight._thread):
                pending.append(blocker)
        return False


def _running_loop() -> Any:
    """Return asyncio's loop, or None under another framework."""
    asyncio = imported("asyncio")
    return asyncio._get_running_loop() if asyncio else None

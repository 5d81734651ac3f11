"""Computations in progress in this process, so that callers who want the same key share one.

The caller that computes is the flight's leader, and the callers that wait are its followers.

A follower never starts a wait that would deadlock. That is a wait for a flight that depends, maybe
through other flights, on the follower's own computation or on the thread that the wait would block.
"""

import contextlib
import contextvars
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple, TypeVar

from servecore._core import Key
from servecore.cache.singleflight.steps import original_error
from servecore.errors import DeadlineExceeded, QueueFull
from servecore.extras import imported

T = TypeVar("T")

# How often a follower checks that its leader's event loop is still running.
_LOOP_CHECK_SECONDS = 0.25
# A thread waits this long for a task at most, because the task may need that thread's pool.
_THREAD_TIMEOUT_SECONDS = 30.0
# These errors come from a leader's own limits, so its followers take over.
_LEADERS_OWN_ERRORS = DeadlineExceeded, QueueFull

# Reentrant, because the garbage collector may close an abandoned leader at any point.
_lock = threading.RLock()
_flights: dict[Key, "Flight"] = {}  # the flights that accept followers
_blocked_threads: dict[int, "Flight"] = {}  # the flight that each blocked thread waits for

# The flights that the current code is computing, outermost first. New tasks inherit them.
_enclosing: contextvars.ContextVar[tuple["Flight", ...]] = contextvars.ContextVar(
    "servecore_flights", default=()
)
# If so, a pool's thread keeps the flights that started it while it runs other callers' work.
_THREADS_INHERIT_FLIGHTS = getattr(sys.flags, "thread_inherit_context", False)


def _reset_after_fork() -> None:
    """A forked child must not wait for its parent's flights, which will never finish there."""
    global _lock
    _lock = threading.RLock()
    for flight in (*_flights.values(), *_enclosing.get()):
        flight._finished = True
    _flights.clear()
    _blocked_threads.clear()


os.register_at_fork(after_in_child=_reset_after_fork)


def _under_lock(action: Callable[[], T]) -> T:
    """On Python 3.14, an exception from a signal handler could leave `with _lock` holding it."""
    try:
        _lock.acquire()
        return action()
    finally:
        _lock.release()


class Urgency(NamedTuple):
    deadline: float = math.inf  # on `time.perf_counter`'s clock; no wait for another outlasts it
    priority: float = 0  # a caller does not follow a flight whose number is higher


NO_URGENCY = Urgency()


class Flight:
    """One caller's computation of one or more keys.

    The leader takes its keys and computes them inside `with flight`. After the flight has finished,
    `answers` holds its results, or `error` says why it failed. It has neither if the leader was
    cancelled or interrupted, and a follower must then take over.
    """

    def __init__(self, in_task: bool, urgency: Urgency = NO_URGENCY) -> None:
        self.urgency = urgency
        self.keys: dict[Key, None] = {}
        self.answers: dict[Key, Any] = {}
        self.error: BaseException | None = None
        self._has_followers = self._closed = self._finished = False
        self._thread = threading.get_ident()
        self._loop = running_loop() if in_task else None
        self._waiting_for: dict[object, Flight] = {}
        self._wakers: dict[Callable[[], object], None] = {}

    def __enter__(self) -> "Flight":
        self._token = _enclosing.set(_enclosing.get() + (self,))  # noqa: RUF005  (it is quicker)
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            error = original_error(error)
            is_shared = isinstance(error, Exception) and not isinstance(error, _LEADERS_OWN_ERRORS)
            if is_shared and self.close():
                self._traceback, self.error = error.__traceback__, error
        self.finish()
        try:  # noqa: SIM105  (contextlib.suppress would slow a miss by 10%)
            _enclosing.reset(self._token)
        except ValueError:  # an abandoned coroutine is closed in whichever context collects it
            pass

    def take_keys(self, keys: Collection[Key], private: bool) -> dict["Flight", list[Key]]:
        """Lead the keys that no flight has, and return the flights that have the other keys.

        A private flight leads all the keys, and other callers cannot follow it.
        """
        may_be_unrelated = _THREADS_INHERIT_FLIGHTS
        for flight in _enclosing.get():
            if flight.keys and not flight._finished and flight.keys.keys() <= set(keys):
                if may_be_unrelated and flight._thread != self._thread:
                    may_be_unrelated = False  # real recursion will repeat the call once more
                    continue
                raise RecursionError(
                    "a cached function called itself with the same arguments, and would wait for "
                    "its own answer for ever"
                )
        others: dict[Flight, list[Key]] = {}
        # `setdefault` is atomic, so this needs no lock. If the other flight closes before it learns
        # of this follower, it leaves no answer, and the follower starts again.
        for key in keys:
            self.keys[key] = None  # first, so that an interrupt cannot leak the key
            if not private and (flight := _flights.setdefault(key, self)) is not self:
                if self.urgency.priority < flight.urgency.priority:
                    _flights[key] = self
                    continue
                del self.keys[key]
                flight._has_followers = True
                others.setdefault(flight, []).append(key)
        return others

    def close(self) -> bool:
        """Stop accepting followers, and return whether there are any."""
        if not self._closed:
            _under_lock(self._release_keys)
        return self._has_followers

    def _release_keys(self) -> None:
        for key in self.keys:
            if _flights.get(key) is self:
                del _flights[key]
        self._closed = True

    def finish(self) -> None:
        """Close the flight and wake its followers. It is safe to call this again."""
        if not self._closed:
            self.close()
        # A follower adds its waker before it reads `_finished`, so this needs no lock.
        self._finished = True
        if self._wakers:
            for wake in list(self._wakers):
                with contextlib.suppress(RuntimeError):  # already woken, or its loop is closed
                    wake()

    def raise_error(self) -> None:
        """Raise the leader's error, if any, without the frames that other followers added to it."""
        if self.error is not None:
            raise self.error.with_traceback(self._traceback)

    def wait(self, deadline: float = math.inf) -> bool:
        """Block until the flight finishes or is abandoned. Return False if that would deadlock."""
        finished = threading.Lock()
        finished.acquire()
        period = _LOOP_CHECK_SECONDS if self._loop else threading.TIMEOUT_MAX
        takes_over_at = time.monotonic() + _THREAD_TIMEOUT_SECONDS
        with self._waiting(finished.release, threading.get_ident()) as may_wait:
            while may_wait and not self._is_over():
                if self._loop and time.monotonic() > takes_over_at:
                    self.close()
                    break
                finished.acquire(timeout=min(period, time_left(deadline)))
        return may_wait

    async def async_wait(self, deadline: float = math.inf) -> bool:
        """Like `wait`, without blocking the event loop."""
        import asyncio  # here, to keep `import servecore` quick

        loop, finished = asyncio.get_running_loop(), asyncio.Event()
        period = math.inf if self._loop in (None, loop) else _LOOP_CHECK_SECONDS
        with self._waiting(lambda: loop.call_soon_threadsafe(finished.set), None) as may_wait:
            while may_wait and not self._is_over():
                pause = min(period, time_left(deadline))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(None if pause == math.inf else pause):
                        await finished.wait()
        return may_wait

    def _is_over(self) -> bool:
        if self._loop and not self._loop.is_running():
            self.close()  # the leader's loop has stopped, so the leader may never run again
            return True
        return self._finished

    @contextlib.contextmanager
    def _waiting(self, wake: Callable[[], object], blocked_thread: int | None) -> Iterator[bool]:
        """Register a follower for the length of the block. Yields False if it would deadlock."""
        enclosing = _enclosing.get()

        def register() -> bool:
            if self._depends_on(enclosing, blocked_thread):
                return False
            self._wakers[wake] = None
            for flight in enclosing:
                flight._waiting_for[wake] = self
            if blocked_thread is not None:
                _blocked_threads[blocked_thread] = self
            return True

        def unregister() -> None:
            self._wakers.pop(wake, None)
            for flight in enclosing:
                flight._waiting_for.pop(wake, None)
            if blocked_thread is not None:
                _blocked_threads.pop(blocked_thread, None)

        try:
            yield _under_lock(register)
        finally:
            _under_lock(unregister)

    def _depends_on(self, flights: tuple["Flight", ...], thread: int | None) -> bool:
        """Whether this flight needs one of `flights`, or `thread`, through any chain of waits."""
        seen, pending = set(), [self]
        while pending:
            flight = pending.pop()
            if flight._finished or flight in seen:
                continue
            if flight in flights or flight._thread == thread:
                return True
            seen.add(flight)
            pending.extend(flight._waiting_for.values())
            if blocker := _blocked_threads.get(flight._thread):
                pending.append(blocker)
        return False


def time_left(deadline: float) -> float:
    """Return the seconds until a deadline. Raises DeadlineExceeded if there are none."""
    if (left := deadline - time.perf_counter()) <= 0:
        raise DeadlineExceeded("the request's timeout expired while it waited for an equal request")
    return left


def running_loop() -> Any:
    """Return the running asyncio loop, or None under another async framework."""
    asyncio = imported("asyncio")
    return asyncio._get_running_loop() if asyncio else None

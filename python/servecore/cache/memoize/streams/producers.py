"""Runs a stream's generator: in its readers' threads, or in a task of its own.

Each item is made inside a private flight, so a reader waits for an item as a follower waits for any
computation, with the same guards against deadlock and recursion.
"""

import contextlib
import contextvars
import threading
import time
from typing import TYPE_CHECKING, Any

from servecore.cache.memoize.streams.buffer import Cursor
from servecore.cache.memoize.streams.call import Call
from servecore.cache.memoize.streams.stream import Stream
from servecore.cache.singleflight.flight import Flight

if TYPE_CHECKING:
    import asyncio

# A generator may rely on its thread's state. So it moves to another thread only when its driver has
# left, or has kept the other readers waiting for this long in all.
_PATIENCE_SECONDS = 0.25
_POLL_SECONDS = 0.002
# How long the generator's event loop may leave a reader on another loop without any reply.
_BLOCKED_LOOP_SECONDS = 5.0

_tasks: set["asyncio.Task[None]"] = set()  # an event loop refers to its tasks only weakly


class ThreadStream(Stream):
    """A generator that one of its readers, the driver, runs. Any other reader can take over."""

    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self._context = contextvars.copy_context()  # the same one, whichever thread runs it
        self._flight: Flight | None = None  # set while an item is being made
        self._driver, self._driver_thread = self.first, threading.get_ident()
        self._idle_seconds, self._has_moved = 0.0, False

    def wait_for_item(self, cursor: Cursor) -> None:
        while self.buffer.must_wait(cursor):
            if flight := self._flight:
                if not flight.wait():
                    self._give_up_on(cursor, "was waiting for this caller")
            elif self._may_drive(cursor):
                self._drive(cursor)
            else:
                time.sleep(_POLL_SECONDS)
                if self._flight is None and self.buffer.must_wait(cursor):
                    self._idle_seconds += _POLL_SECONDS

    def _may_drive(self, cursor: Cursor) -> bool:
        return (
            cursor is self._driver
            or self._driver.position is None
            or self._driver_thread == threading.get_ident()
            or self._idle_seconds >= _PATIENCE_SECONDS
        )

    def _drive(self, cursor: Cursor) -> None:
        flight, thread = Flight(in_task=False), threading.get_ident()
        try:
            with self.buffer.lock:
                if self._flight or not self.buffer.must_wait(cursor):
                    return
                self._flight = flight
            if cursor is not self._driver and thread != self._driver_thread:
                self._idle_seconds, self._has_moved = 0.0, True
            self._driver, self._driver_thread = cursor, thread
            self._context.run(self._make_item, flight)
        except BaseException as error:
            if not isinstance(error, Exception):  # such as KeyboardInterrupt
                if self._flight is flight:
                    self._fail(error, cursor)
                raise
            self._fail(error, None if self._has_moved else self.first)
        finally:
            if self._flight is flight:
                self._flight = None
            flight.finish()

    def _make_item(self, flight: Flight) -> None:
        with flight:
            flight.take_keys((self._call.key,), private=True)
            try:
                item = next(self._resume())
            except StopIteration as stop:
                self._finish(stop.value)
            else:
                self._add(item)

    def _close_generator(self) -> None:
        if self._flight is None:  # or else a dropped reader is running it, and will release it
            self._context.run(self._generator.close)


class TaskStream(Stream):
    """An async generator that runs in its own task, so cancelling a reader does not cancel it.

    It never moves to another loop. A loop that shuts down closes the async generators inside this
    one, which would then seem to have reached their ends.
    """

    def __init__(self, call: Call, loop: "asyncio.AbstractEventLoop") -> None:
        super().__init__(call)
        self._loop, self._is_closing = loop, False
        self._prepare_item()
        self._task = loop.create_task(self._run(), name=f"servecore: {call.site.spec.name}")
        self._task.add_done_callback(self._on_done)
        _tasks.add(self._task)

    async def wait_for_item(self, cursor: Cursor) -> None:
        import asyncio  # here, to keep `import servecore` quick

        while True:
            flight, wanted = self._next  # first, so that we never ask for an item after ours
            if not self.buffer.must_wait(cursor):
                return
            if asyncio.get_running_loop() is self._loop:
                wanted.set()
                may_wait = await flight.async_wait()
            else:
                may_wait = await self._wait_from_afar(flight, wanted)
            if not may_wait and self.buffer.must_wait(cursor):
                self._give_up_on(cursor, "was on an event loop that is blocked or has stopped")

    async def _wait_from_afar(self, flight: Flight, wanted: "asyncio.Event") -> bool:
        """Ask for an item from another loop, and wait. Return False if waiting again is futile."""
        import asyncio

        replied = threading.Event()
        try:
            self._loop.call_soon_threadsafe(wanted.set)
            self._loop.call_soon_threadsafe(replied.set)
            async with asyncio.timeout(_BLOCKED_LOOP_SECONDS):
                return await flight.async_wait() and self._loop.is_running()
        except TimeoutError:
            return replied.is_set()
        except RuntimeError:  # the loop is closed
            return False

    def _prepare_item(self) -> None:
        import asyncio

        self._next = Flight(in_task=True), asyncio.Event()

    async def _run(self) -> None:
        try:
            while not self.buffer.ended:
                flight, wanted = self._next
                with flight:
                    await self._make_item(flight, wanted)
                    self._prepare_item()
        finally:
            self._is_closing = True
            await self._generator.aclose()

    async def _make_item(self, flight: Flight, wanted: "asyncio.Event") -> None:
        import asyncio

        try:
            flight.take_keys((self._call.key,), private=True)
            try:
                await wanted.wait()
            except asyncio.CancelledError as cancelled:
                if self.buffer.ended:
                    return
                step = self._resume().athrow(cancelled)  # it may be the generator's own timeout
            else:
                if self._generator.ag_frame is None:  # the loop has closed all its generators
                    raise asyncio.CancelledError
                step = anext(self._resume())
            try:
                item, record = await step, self._add
            except StopAsyncIteration:
                item, record = None, self._finish
            if self._task.cancelling():  # the generator caught that, and may have been cut short
                self._stop_sharing("was cancelled")
                if not wanted.is_set():
                    raise asyncio.CancelledError
            record(item)
        except BaseException as error:
            self._fail(error, self.first)
            if not isinstance(error, Exception):
                raise

    def _on_done(self, task: "asyncio.Task[None]") -> None:
        import asyncio

        _tasks.discard(task)
        self._fail(asyncio.CancelledError(), self.first)  # if it was cancelled before it started
        self._next[0].finish()

    def _close_generator(self) -> Any:
        import asyncio

        with contextlib.suppress(RuntimeError):  # the loop is closed
            self._loop.call_soon_threadsafe(lambda: self._is_closing or self._task.cancel())
        return self._wait_until_closed() if asyncio._get_running_loop() is self._loop else None

    async def _wait_until_closed(self) -> None:
        import asyncio

        if not self._task.done():
            await asyncio.wait([self._task])
        if not self._task.cancelled():
            self._task.result()


class InlineStream(Stream):
    """An async generator under another framework than asyncio. Nobody can join its one reader."""

    async def wait_for_item(self, cursor: Cursor) -> None:
        try:
            item = await anext(self._resume())
        except StopAsyncIteration:
            self._finish(None)
        else:
            self._add(item)

    def join(self) -> None:
        return None

    def _close_generator(self) -> Any:
        return self._generator.aclose()

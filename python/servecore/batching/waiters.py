"""What a thread or a task sleeps on. A wake-up is never lost, and a needless one does no harm."""

import contextlib
import math
import threading
from collections.abc import Iterable
from time import perf_counter
from typing import Any

from servecore.batching.batch import Batch

_LONGEST_SLEEP = 3600.0  # a lock refuses a huge timeout


class Waiter:
    """`wakes_at` is when it will next look at the queue unprompted. `batch` is what it runs."""

    __slots__ = ("batch", "wakes_at")

    def __init__(self) -> None:
        self.wakes_at = 0.0
        self.batch: Batch | None = None

    def wake(self) -> None:
        raise NotImplementedError

    def _pause(self) -> float:
        return max(min(self.wakes_at - perf_counter(), _LONGEST_SLEEP), 0)


class ThreadWaiter(Waiter):
    __slots__ = ("_asleep",)

    def __init__(self) -> None:
        super().__init__()
        self._asleep = threading.Lock()
        self._asleep.acquire()

    def sleep(self) -> None:
        self._asleep.acquire(timeout=self._pause())

    def wake(self) -> None:
        with contextlib.suppress(RuntimeError):  # it has been woken already
            self._asleep.release()


class TaskWaiter(Waiter):
    __slots__ = ("_woken", "loop")

    def __init__(self) -> None:
        import asyncio  # here, to keep `import servecore` quick

        super().__init__()
        self.loop = asyncio.get_running_loop()
        self._woken = self.loop.create_future()

    async def sleep(self) -> None:
        timer = self.wakes_at < math.inf and self.loop.call_later(self._pause(), self.wake)
        try:
            await self._woken
            self._woken = self.loop.create_future()
        finally:
            if timer:
                timer.cancel()

    def wake(self) -> None:
        """Requires: its event loop's thread."""
        if not self._woken.done():
            self._woken.set_result(None)


def wake_all(waiters: Iterable[Waiter]) -> None:
    """Wake them from any thread. Each event loop is signalled once, since that drops the GIL."""
    by_loop: dict[Any, list[TaskWaiter]] = {}
    for waiter in waiters:
        if isinstance(waiter, TaskWaiter):
            by_loop.setdefault(waiter.loop, []).append(waiter)
        else:
            waiter.wake()
    for loop, tasks in by_loop.items():
        with contextlib.suppress(RuntimeError):  # the loop is closed
            loop.call_soon_threadsafe(_wake_tasks, tasks)


def _wake_tasks(waiters: list[TaskWaiter]) -> None:
    for waiter in waiters:
        waiter.wake()

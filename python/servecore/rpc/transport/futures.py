"""Futures for the results of requests. Each is completed once, by one thread."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")


class BlockingFuture:
    """A minimal future for a blocking call. A real Future would make a small call 10% slower."""

    __slots__ = ("_done_lock", "_error", "_value", "is_done")

    def __init__(self) -> None:
        self.is_done = False
        self._error: BaseException | None = None
        self._done_lock = threading.Lock()
        self._done_lock.acquire()

    def set_result(self, value: Any) -> None:
        self._value, self.is_done = value, True
        self._done_lock.release()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self.set_result(None)

    def wait_done(self, seconds: float) -> None:
        """Sleep until the future is done, for at most `seconds`."""
        self._done_lock.acquire(timeout=seconds)

    def pop_result(self) -> Any:
        """Return the result or raise the error. Requires: the future is done.

        The future drops its references to both, so that a traceback forms no reference cycle.
        """
        try:
            if self._error:
                raise self._error
            return self._value
        finally:
            self._error = self._value = None


class RpcFuture(Future[Any]):
    """A Future that cannot be cancelled.

    If `drive` is given, `result` and `exception` wait by calling it with the future and a deadline,
    so that the waiting thread can read the sockets itself.
    """

    def __init__(self, drive: Callable[["RpcFuture", float], None] | None = None) -> None:
        super().__init__()
        self._drive = drive
        self.set_running_or_notify_cancel()

    @property
    def is_done(self) -> bool:
        return self.done()

    def wait_done(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            super().exception(seconds)

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(self._drive_and_get_timeout(timeout))
        finally:
            del self  # Otherwise the traceback forms a cycle that keeps the payload alive.

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._drive_and_get_timeout(timeout))

    def _drive_and_get_timeout(self, timeout: float | None) -> float | None:
        """Wait in `drive`, if there is one. Return how much longer the caller should wait."""
        if not self._drive:
            return timeout
        self._drive(self, float("inf") if timeout is None else time.monotonic() + timeout)
        return 0


AnyFuture: TypeAlias = BlockingFuture | RpcFuture


def in_background(work: Callable[[], _Result], name: str) -> Future[_Result]:
    """Run `work` on a new daemon thread, so that it neither queues for a pool nor delays exit."""
    future = RpcFuture()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future

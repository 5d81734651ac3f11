"""Where the end of a request is recorded. One thread completes it."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

_Result = TypeVar("_Result")


class Blocking:
    """For a caller that waits on the spot. A Future would add a tenth to a small call."""

    __slots__ = ("_error", "_gate", "_value", "is_done")

    def __init__(self) -> None:
        self.is_done = False
        self._error: BaseException | None = None
        self._gate = threading.Lock()
        self._gate.acquire()

    def set_result(self, value: Any) -> None:
        self._value, self.is_done = value, True
        self._gate.release()

    def set_exception(self, error: BaseException) -> None:
        self._error = error
        self.set_result(None)

    def pause(self, seconds: float) -> None:
        """Sleep until it is done, or for that long."""
        self._gate.acquire(timeout=seconds)

    def take(self) -> Any:
        """Requires: it is done. It keeps nothing, so that a traceback makes no cycle."""
        try:
            if self._error:
                raise self._error
            return self._value
        finally:
            self._error = self._value = None


class Pending(Future[Any]):
    """A future that cannot be cancelled, and that calls `drive` while it is waited for."""

    def __init__(self, drive: Callable[["Pending", float], None] | None = None) -> None:
        super().__init__()
        self._drive = drive
        self.set_running_or_notify_cancel()

    @property
    def is_done(self) -> bool:
        return self.done()

    def pause(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            super().exception(seconds)

    def result(self, timeout: float | None = None) -> Any:
        try:
            return super().result(self._left_after_driving(timeout))
        finally:
            del self  # or the traceback would make a cycle that keeps the payload

    def exception(self, timeout: float | None = None) -> BaseException | None:
        return super().exception(self._left_after_driving(timeout))

    def _left_after_driving(self, timeout: float | None) -> float | None:
        if not self._drive:
            return timeout
        self._drive(self, float("inf") if timeout is None else time.monotonic() + timeout)
        return 0


Outcome: TypeAlias = Blocking | Pending


def in_background(work: Callable[[], _Result], name: str) -> Future[_Result]:
    """Give the work a thread of its own, so that it waits for no other and holds up no exit."""
    future = Pending()

    def run() -> None:
        try:
            result = work()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run, name=name, daemon=True).start()
    return future

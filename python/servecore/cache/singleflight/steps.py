"""Lets one piece of logic serve both blocking and async callers.

The logic is a generator. Wherever it has to wait, it yields a `Step` and is sent the step's result.
`run_blocking` and `run_async` are the two drivers that carry the steps out.

The user's function is a step too, so it runs in the driver and not inside a generator. Its
traceback therefore has no generator frames, and a StopIteration that it raises stays one.

A step that raises ends the call. The driver throws `StepFailed` into the generator, so that it can
record the error and clean up, and then raises the original error. On cancellation or
KeyboardInterrupt the driver closes the generator instead.
"""

import contextlib
import inspect
from collections.abc import Callable, Generator
from typing import Any, TypeVar

Result = TypeVar("Result")


class Step:
    """One operation in two forms: `blocking(*args)` for a thread, `awaitable(*args)` for a task.

    The async form may also return a plain result.
    """

    __slots__ = ("args", "awaitable", "blocking")

    def __init__(
        self, blocking: Callable[..., Any], awaitable: Callable[..., Any], *args: object
    ) -> None:
        self.blocking, self.awaitable, self.args = blocking, awaitable, args


Steps = Generator[Step, Any, Result]


class StepFailed(Exception):
    """Tells a generator that the step it yielded raised `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def run_blocking(steps: Steps[Result]) -> Result:
    """Carry out each step in this thread, and return the generator's result."""
    result: Any = None
    try:
        while True:
            try:
                step = steps.send(result)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            result = step.blocking(*step.args)
    except Exception as error:
        _report_failure(steps, error)
        raise
    finally:
        steps.close()


async def run_async(steps: Steps[Result]) -> Result:
    """Await each step, and return the generator's result."""
    result: Any = None
    try:
        while True:
            try:
                step = steps.send(result)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            result = step.awaitable(*step.args)
            if inspect.isawaitable(result):
                result = await result
    except Exception as error:
        _report_failure(steps, error)
        raise
    finally:
        steps.close()


def _report_failure(steps: Steps[Any], error: Exception) -> None:
    """Has no effect if the generator itself raised the error, since it has then finished."""
    with contextlib.suppress(StepFailed):
        steps.throw(StepFailed(error))

"""Lets one piece of logic serve both blocking and async callers.

The logic is a generator. Wherever it has to wait, it yields a `Step` and is sent the step's result.
`run_blocking` and `run_async` are the two drivers that carry the steps out.

The user's function is a step too, so it runs in the driver and not inside a generator. Its
traceback therefore has no generator frames, and a StopIteration that it raises stays one.

A step that raises ends the call. The driver throws `StepFailed` into the generator, so that it can
record the error and clean up, and then raises the original error. On cancellation or
KeyboardInterrupt the driver closes the generator instead.

Other user code, such as a `flatten`, does run inside the generator. Python turns its StopIteration
into a RuntimeError, and `original_error` undoes that.
"""

import contextlib
import inspect
from collections.abc import Callable, Generator
from types import CoroutineType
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


# A function without arguments is a step too, if its two forms are the same.
Steps = Generator[Step | Callable[[], Any], Any, Result]


class StepFailed(Exception):
    """Tells a generator that the step it yielded raised `error`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def original_error(error: BaseException) -> BaseException:
    """Given an error that passed through our generators, return the one that was first raised."""
    if isinstance(error, StepFailed):
        return error.error
    stop = error.__cause__
    if type(error) is RuntimeError and isinstance(stop, StopIteration) and stop.__traceback__:
        converted_in = stop.__traceback__.tb_frame.f_globals.get("__name__", "")
        # The first answer is kept, because a follower that raises `stop` changes its traceback.
        if vars(error).setdefault("_is_converted", converted_in.startswith("servecore.")):
            return stop
    return error


def run_blocking(steps: Steps[Result]) -> Result:
    """Carry out each step in this thread, and return the generator's result."""
    result: Any = None
    try:
        while True:
            try:
                step = steps.send(result)
            except StopIteration as stop:
                return stop.value  # type: ignore[no-any-return]
            except RuntimeError as error:
                if (original := original_error(error)) is error:
                    raise
                raise original from original.__cause__
            result = step.blocking(*step.args) if isinstance(step, Step) else step()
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
            result = step.awaitable(*step.args) if isinstance(step, Step) else step()
            if type(result) is CoroutineType or inspect.isawaitable(result):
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

"""Carries a caller's current CUDA streams over to wherever its work goes on.

The current stream belongs to a thread. So it is lost when work moves to another thread, and may
change whenever a task or a generator is suspended. On another stream, a tensor could be read while
it is still being written, and its memory could be reused while it is still being read.
"""

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Coroutine, Generator, Iterator
from typing import Any, NamedTuple, TypeVar

import numpy as np

from servecore import _core
from servecore.extras import imported
from servecore.values import cuda_driver

Result = TypeVar("Result")

_HOST_TYPES = frozenset((str, bytes, int, float, bool, type(None), np.ndarray))
_PER_THREAD_STREAM = 2  # cudaStreamPerThread, which names a different stream in each thread


class _Stream(NamedTuple):
    library: str
    device: int
    handle: int
    stream: Any

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        cuda = sys.modules[self.library].cuda
        if self.library == "torch":
            with cuda.stream(self.stream):
                yield
        else:
            with cuda.Device(self.device), self.stream:
                yield

    def synchronize(self) -> None:
        with self.current():  # a default stream's handle names that of the current device
            self.stream.synchronize()


class Streams:
    """The PyTorch and CuPy streams that are current now, on every device.

    Only streams that differ from the current ones are ever touched, since to touch an unused device
    would create a context on it.
    """

    __slots__ = ("_streams", "_thread", "key")

    def __init__(self) -> None:
        self._streams, self._thread = _current_streams(), threading.get_ident()
        self.key: tuple[int, ...] = ()  # equal for the same streams
        if self._streams:
            self.key = tuple(each.handle for each in self._streams if each.handle)
            self._synchronize_per_thread()

    def synchronize(self) -> bool:
        """Wherever another stream is now current, wait for both. Return whether there was one."""
        if not self._streams:
            return False
        for ours, current in (replaced := self._replaced()):
            ours.synchronize()
            current.synchronize()
        return bool(replaced)

    def carry(self, value: Any) -> Any:
        """Return a value that was decoded on these streams, or a copy made on the current ones."""
        if not self._streams or type(value) in _HOST_TYPES:
            return value
        return _core.decode(_core.encode(value)) if self.synchronize() else value

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for ours, _ in self._replaced():
                stack.enter_context(ours.current())
            if self._thread != threading.get_ident():
                stack.callback(self._synchronize_per_thread)
            yield

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        if not self._streams:
            return function(*args)
        with self.current():
            return function(*args)

    def async_run(
        self, function: Callable[..., Coroutine[Any, Any, Result]], *args: Any
    ) -> Coroutine[Any, Any, Result]:
        """Run an async function on these streams, whichever other tasks make current meanwhile.

        Requires: it does not change the current streams itself.
        """
        if not self._streams:
            return function(*args)

        async def run() -> Result:
            return await self._resume(function(*args))

        return run()

    @types.coroutine
    def _resume(self, coroutine: Coroutine[Any, Any, Result]) -> Generator[Any, Any, Result]:
        resume: Callable[[Any], Any] = coroutine.send
        value = None
        while True:
            with self.current():
                try:
                    awaited = resume(value)
                except StopIteration as stop:
                    result: Result = stop.value
                    break
            try:
                resume, value = coroutine.send, (yield awaited)
            except BaseException as error:
                resume, value = coroutine.throw, error
        self.synchronize()  # the caller may go on with either
        return result

    def _replaced(self) -> list[tuple[_Stream, _Stream]]:
        """Return each of these streams that is not current, with the one that is."""
        now = {(each.library, each.device): each for each in _current_streams()}
        pairs = [(ours, now.get((ours.library, ours.device), ours)) for ours in self._streams]
        return [(ours, current) for ours, current in pairs if ours.handle != current.handle]

    def _synchronize_per_thread(self) -> None:
        """No other thread could wait for such a stream later."""
        for each in self._streams:
            if each.handle == _PER_THREAD_STREAM:
                each.synchronize()


def are_in_use() -> bool:
    """Whether PyTorch or CuPy has begun to use a GPU."""
    return bool(_current_streams())


def _current_streams() -> list[_Stream]:
    found = []
    if (torch := imported("torch")) and torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            stream = torch.cuda.current_stream(device)
            found.append(_Stream("torch", device, stream.cuda_stream, stream))
    if (cupy := imported("cupy")) and not cuda_driver.is_unused():
        for device in range(_device_count(cupy)):
            stream = cupy.cuda.get_current_stream(device)
            found.append(_Stream("cupy", device, stream.ptr, stream))
    return found


def _device_count(cupy: Any) -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:  # it is imported, but there is no driver
        return 0

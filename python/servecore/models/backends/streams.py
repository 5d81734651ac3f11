"""Carries a caller's current CUDA streams over to the thread that runs its request.

Each thread has its own current stream. On a stream other than the caller's, a model could read
an input that is still being written, and the memory of its outputs could be reused while the
caller's kernels still read it.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

from servecore.extras import imported

Result = TypeVar("Result")

_PER_THREAD_STREAM = 2  # cudaStreamPerThread, which names a different stream in each thread


class Streams:
    """The non-default PyTorch and CuPy streams that are current in the constructing thread."""

    def __init__(self) -> None:
        self._scopes: list[Callable[[], Any]] = []
        self._thread = threading.get_ident()
        self.key: tuple[int, ...] = ()  # equal for the same streams
        if (torch := imported("torch")) and torch.cuda.is_initialized():
            for device in range(torch.cuda.device_count()):
                if (stream := torch.cuda.current_stream(device)).cuda_stream:
                    self._scopes.append(partial(torch.cuda.stream, stream))
                    self.key += (stream.cuda_stream,)
        if cupy := imported("cupy"):
            for device in range(_device_count(cupy)):
                if (stream := cupy.cuda.get_current_stream(device)).ptr == _PER_THREAD_STREAM:
                    with cupy.cuda.Device(device):
                        stream.synchronize()
                elif stream.ptr:
                    self._scopes.append(partial(_on_cupy_stream, cupy, device, stream))
                    self.key += (stream.ptr,)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for scope in self._scopes:
                stack.enter_context(scope())
            yield

    def run(self, function: Callable[..., Result], *args: Any) -> Result:
        if not self._scopes or self._thread == threading.get_ident():
            return function(*args)
        with self.current():
            return function(*args)


def _device_count(cupy: Any) -> int:
    try:
        return int(cupy.cuda.runtime.getDeviceCount())
    except RuntimeError:  # it is imported, but there is no driver
        return 0


@contextlib.contextmanager
def _on_cupy_stream(cupy: Any, device: int, stream: Any) -> Iterator[None]:
    with cupy.cuda.Device(device), stream:
        yield

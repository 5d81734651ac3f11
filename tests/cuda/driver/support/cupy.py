"""A fake CuPy on the test driver's memory, with only what the cache and its tests use.

Every operation is queued on the current stream. With SERVECORE_TEST_EXPORT=exchange, arrays offer
DLPack's C exchange API and no capsules.
"""

import os
import threading
from types import SimpleNamespace

import fake_dlpack
import fake_driver
import numpy as np
from fake_driver import library


class _Stream(fake_driver.Stream):
    def __enter__(self):
        _current.streams[self.device_id].append(self)
        return self

    def __exit__(self, *exception):
        _current.streams[self.device_id].pop()


class _Current(threading.local):
    def __init__(self):
        self.devices = [0]
        self.streams = [[_Stream(device, ptr=0)] for device in range(2)]


_current = _Current()


def get_current_stream(device_id=-1):
    return _current.streams[_current.devices[-1] if device_id < 0 else device_id][-1]


class Device:
    def __init__(self, device):
        self.id = device

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    def __enter__(self):
        _current.devices.append(self.id)
        return self

    def __exit__(self, *exception):
        _current.devices.pop()


class Stream(_Stream):
    def __init__(self):
        super().__init__(_current.devices[-1])


cuda = SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=get_current_stream,
    runtime=SimpleNamespace(getDeviceCount=lambda: len(_current.streams)),
)


class _Memory:
    def __init__(self, size):
        self.stream = get_current_stream()
        self.start = library.allocate_array(self.stream.device_id, size) if size else 0

    def __del__(self, free=library.free_array):
        if self.start:
            free(self.stream.ptr, self.stream.device_id, self.start)


class ndarray:
    """`indices` has the array's shape, and says where in `memory` each element is."""

    def __init__(self, memory, dtype, indices):
        self._memory, self._indices = memory, indices
        self.dtype, self.device = dtype, Device(memory.stream.device_id)
        self.shape, self.ndim, self.size = indices.shape, indices.ndim, indices.size
        self.nbytes = self.size * dtype.itemsize
        self.flags = SimpleNamespace(c_contiguous=indices.flags.c_contiguous)
        self._first = int(indices.flat[0]) if self.size else 0
        strides = [stride // indices.itemsize for stride in indices.strides]
        self._tensor = fake_dlpack.describe(
            memory.start, self._first, self.device.id, dtype, self.shape, strides
        )

    def __len__(self):
        return len(self._indices)

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Use `.get()`.")

    def __getitem__(self, index):
        if isinstance(index, np.ndarray):
            return self._gather(self._indices[index])
        return ndarray(self._memory, self.dtype, self._indices[index])

    @property
    def T(self):
        return ndarray(self._memory, self.dtype, self._indices.T)

    def copy(self):
        return self._gather(self._indices)

    def reshape(self, shape):
        dense = self if self.flags.c_contiguous else self.copy()
        return ndarray(dense._memory, self.dtype, dense._indices.reshape(shape))

    def set(self, host):
        assert self.flags.c_contiguous
        assert (host.shape, host.dtype) == (self.shape, self.dtype)
        if self.size:
            library.queue_write(*self._queue(), self._address(), host.tobytes(), self.nbytes)

    def get(self):
        with self.device:
            dense = self.reshape(self.shape)
            get_current_stream().synchronize()
        host = np.empty(self.shape, self.dtype)
        if self.size:
            library.read_array(host.ctypes.data, dense._address(), self.nbytes)
        return host

    def _gather(self, indices, out=None):
        assert _current.devices[-1] == self.device.id, "the array is not on the current device"
        out = empty(indices.shape, self.dtype) if out is None else out
        flat = np.ascontiguousarray(indices, np.int64)
        if out.size:
            ends = out._address(), self._memory.start
            width = self.dtype.itemsize
            library.queue_gather(*self._queue(), *ends, flat.ctypes.data, out.size, width)
        return out

    def _address(self):
        return self._memory.start + self._first * self.dtype.itemsize

    def _queue(self):
        return get_current_stream(self.device.id).ptr, self.device.id

    def __dlpack_device__(self):
        return fake_dlpack.CUDA, self.device.id

    if os.environ["SERVECORE_TEST_EXPORT"] == "exchange":
        __dlpack_c_exchange_api__ = fake_dlpack.exchange_api_capsule(
            lambda array: array._tensor, lambda device: get_current_stream(device).ptr
        )
    else:

        def __dlpack__(self, *, stream=None):
            assert stream == (self._queue()[0] or 1), "only the current stream is in order"
            return fake_dlpack.tensor_capsule(self._tensor, self)


def empty(shape, dtype=float):
    size, dtype = int(np.prod(shape)), np.dtype(dtype)
    return ndarray(_Memory(size * dtype.itemsize), dtype, np.arange(size).reshape(shape))


def asarray(host):
    array = empty(host.shape, host.dtype)
    array.set(host)
    return array


def ascontiguousarray(array):
    """As in CuPy, the result has at least one axis."""
    if array.flags.c_contiguous:
        return array if array.ndim else array[None]
    return array.copy()


def concatenate(arrays):
    out = empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
    first = 0
    for array in arrays:
        array._gather(array._indices, out[first : first + len(array)])
        first += len(array)
    return out

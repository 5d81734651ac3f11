"""Installs the test driver in this process, and lets tests inspect and control it.

The driver runs on the CPU, so these tests prove nothing about a real GPU. See native/driver.cc.
"""

import contextlib
import ctypes
import os
from collections import Counter
from ctypes import c_char_p, c_long, c_size_t, c_void_p

import servecore.cache.cuda

library = ctypes.CDLL(os.environ["SERVECORE_TEST_DRIVER"])

for name, (result, *arguments) in {
    "take_misuses": [c_char_p],
    "list_counts": [c_char_p],
    "fail_call": [None, c_char_p, c_long],
    "limit_memory": [c_long, c_long],
    "alias_registered": [None, c_long],
    "create_stream": [c_long, c_long],
    "set_stream": [None, *[c_long] * 4],
    "queued": [c_long, c_long, c_long],
    "finish_stream": [None, c_long, c_long],
    "finish_all": [None],
    "allocate_array": [c_long, c_long, c_long],
    "free_array": [None, *[c_long] * 3],
    "queue_write": [None, *[c_long] * 3, c_char_p, c_long],
    "queue_gather": [None, *[c_long] * 4, c_void_p, c_long, c_long],
    "read_array": [None, c_void_p, c_long, c_long],
}.items():
    getattr(library, name).restype, getattr(library, name).argtypes = result, arguments


# The primary contexts of the two devices, and one that some other library made.
CONTEXTS = {"cuda:0": 0x100, "cuda:1": 0x101, "foreign": 0x102}


def call(name, *arguments):
    """Call a driver function, and return its result code."""
    return getattr(library, name)(*(c_size_t(a) if type(a) is int else a for a in arguments))


def address_of(name):
    return ctypes.cast(getattr(library, name), c_void_p).value


servecore.cache.cuda.resolve_driver = lambda names: [address_of(name) for name in names]
servecore.cache.cuda.compile_kernels = lambda major, minor: f"sm_{major}{minor}".encode()


def finish_all():
    """Run all queued work, starting with the newest stream."""
    library.finish_all()


def take_misuses():
    """Return, and forget, each use of the driver that its documentation forbids."""
    return library.take_misuses().decode().splitlines()


def counts():
    """Return counts of the calls to each function and kernel, bytes copied, and live resources."""
    lines = (line.split("=") for line in library.list_counts().decode().splitlines())
    return Counter({name: int(value) for name, value in lines})


@contextlib.contextmanager
def counting():
    """Yield a Counter, which gets the change in `counts()` when the block ends."""
    change, before = Counter(), counts()
    try:
        yield change
    finally:
        change.update(counts())
        change.subtract(before)


@contextlib.contextmanager
def failing(function, nth=1):
    """Make the nth call from now return CUDA_ERROR_UNKNOWN. Yields as `counting` does."""
    library.fail_call(function.encode(), nth)
    try:
        with counting() as change:
            yield change
    finally:
        library.fail_call(function.encode(), 0)


@contextlib.contextmanager
def free_memory(size):
    """Leave `size` bytes for cuMemAlloc."""
    before = library.limit_memory(counts()["live device bytes"] + size)
    try:
        yield
    finally:
        library.limit_memory(before)


@contextlib.contextmanager
def aliasing_registered_memory():
    """Act as a device that cannot use the host's pointer for registered memory."""
    library.alias_registered(True)
    try:
        yield
    finally:
        library.alias_registered(False)


class Stream:
    """A stream of one device: a new one, or with `ptr=0` its default."""

    def __init__(self, device, ptr=None):
        self.device_id = device
        self.ptr = library.create_stream(device) if ptr is None else ptr

    @property
    def done(self):
        return library.queued(self.ptr, self.device_id) == 0

    def synchronize(self):
        library.finish_stream(self.ptr, self.device_id)

    def capturing(self):
        """Capture a graph in the global mode, which is PyTorch's default."""
        return self._marked(capturing=True)

    def stalled(self):
        """Block any thread that waits for this stream, as a long kernel would."""
        return self._marked(stalled=True)

    @contextlib.contextmanager
    def _marked(self, *, capturing=False, stalled=False):
        library.set_stream(self.ptr, self.device_id, capturing, stalled)
        try:
            yield
        finally:
            library.set_stream(self.ptr, self.device_id, False, False)

"""Seeded arrays, and ways to move them through a cache and check what comes back."""

import cupy
import numpy as np

KIB = 1024


def random_array(shape, dtype=np.uint8, *, seed=0):
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    data = np.random.default_rng(seed).integers(0, 2 if dtype is bool else 256, size, np.uint8)
    return data.view(dtype).reshape(shape)


def on_device(host, device=0):
    """Return an array whose contents are ready for any stream."""
    with cupy.cuda.Device(device):
        array = cupy.asarray(host)
        cupy.cuda.get_current_stream().synchronize()
    return array


def put(cache, request, response):
    return cache.put(cache.key(request, model="m"), response)


def get(cache, request, **options):
    return cache.get(cache.key(request, model="m"), **options)


def assert_holds(array, host, device=0):
    """Assert that `array` equals `host`. Only the current stream is waited for."""
    __tracebackhide__ = True
    assert type(array) is cupy.ndarray, type(array)
    found, expected = (array.device.id, array.dtype, array.shape), (device, host.dtype, host.shape)
    assert found == expected, f"{found} is not {expected}"
    assert array.get().tobytes() == host.tobytes(), "the bytes differ"

"""Fixtures for tests on a real GPU. Without one, every test here skips."""

import os

import numpy as np
import pytest

import servecore as sc
from servecore.values.cuda_driver import compute_capabilities

# Clock cycles for which a delayed stream is busy: 0.2 s or more, far longer than any call here.
DELAY = 500_000_000

SPIN = """
extern "C" __global__ void spin(long long cycles) {
  long long start = clock64();
  while (clock64() - start < cycles) {}
}
"""


class Torch:
    def __init__(self):
        self.torch = pytest.importorskip("torch")
        if not self.torch.cuda.is_available():
            pytest.skip("this PyTorch cannot use the GPU")

    def upload(self, array):
        if array.dtype.name == "bfloat16":
            return self.upload(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array.copy()).cuda()

    def download(self, tensor):
        if tensor.dtype == self.torch.bfloat16:
            return self.download(tensor.view(self.torch.int16)).view("bfloat16")
        return tensor.cpu().numpy()

    def from_dlpack(self, source):
        return self.torch.from_dlpack(source)

    def stream(self):
        return self.torch.cuda.Stream()

    def on(self, stream):
        return self.torch.cuda.stream(stream)

    def delay(self, times=1):
        self.torch.cuda._sleep(DELAY * times)

    def is_busy(self, stream):
        return not stream.query()

    def wait(self):
        self.torch.cuda.synchronize()


class CuPy:
    def __init__(self):
        self.cupy = pytest.importorskip("cupy")
        self._spin = self.cupy.RawKernel(SPIN, "spin")

    def upload(self, array):
        if array.dtype.name == "bfloat16":
            if int(self.cupy.__version__.partition(".")[0]) < 14:
                pytest.skip("CuPy has bfloat16 from version 14")
            return self.upload(array.view(np.int16)).view(array.dtype)
        return self.cupy.array(array, blocking=True)

    def download(self, tensor):
        return tensor.get()

    def from_dlpack(self, source):
        return self.cupy.from_dlpack(source)

    def stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def on(self, stream):
        return stream

    def delay(self, times=1):
        self._spin((1,), (1,), (np.int64(DELAY * times),))

    def is_busy(self, stream):
        return not stream.done

    def wait(self):
        self.cupy.cuda.Device().synchronize()


class Jax:
    def __init__(self):
        # Otherwise JAX reserves most of the GPU's memory, and the other libraries run out.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
        self.jax = pytest.importorskip("jax")
        if self.jax.default_backend() != "gpu":
            pytest.skip("this JAX cannot use the GPU")

    def upload(self, array):
        return self.jax.device_put(array, self.jax.devices()[0])

    def download(self, tensor):
        return np.asarray(tensor)


@pytest.fixture(scope="session")
def gpu_count():
    return len(compute_capabilities())


@pytest.fixture(autouse=True)
def needs_gpu(gpu_count):
    if not gpu_count:
        pytest.skip("there is no CUDA GPU")


@pytest.fixture(params=[Torch, CuPy, Jax])
def library(request):
    return request.param()


@pytest.fixture(params=[Torch, CuPy])
def stream_library(request):
    """A library that has a current stream, and tensors that can be written to."""
    return request.param()


@pytest.fixture
def pytorch():
    return Torch()


@pytest.fixture(params=[None, "cuda:0"], ids=["host cache", "device cache"])
def cache(request):
    with sc.Cache("32MiB", device=request.param) as cache:
        yield cache


@pytest.fixture
def random_array():
    """Return a function that makes a new random host array on each call."""
    rng = np.random.default_rng(0)

    def random_array(*shape, dtype="float32"):
        if dtype == "bfloat16":
            pytest.importorskip("ml_dtypes")
        return np.asarray(rng.integers(0, 2 if dtype == "bool" else 100, shape)).astype(dtype)

    return random_array

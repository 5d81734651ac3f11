"""An impossible use of CUDA raises an error that names the cause."""

import cupy
import fake_driver
import pytest
from samples import KIB, assert_holds, get, on_device, put, random_array

import servecore as sc
from servecore.errors import CudaError

X = random_array((6, 2 * KIB))

USES = {
    "small key": lambda cache, x: cache.key(x[0, :8], model="m"),
    "large key": lambda cache, x: cache.key(x, model="m"),
    "put": lambda cache, x: put(cache, 1, x),
    "get": lambda cache, x: get(cache, 0),
    "rows": lambda cache, x: cache.memoize_rows("x")(lambda x: x)(x),
}


def test_missing_device_is_named():
    with pytest.raises(CudaError, match=r"cuda:2\b") as caught:
        sc.Cache("1MiB", device="cuda:2")
    assert isinstance(caught.value, sc.Error)
    assert isinstance(caught.value, RuntimeError)


def test_arena_that_does_not_fit_names_the_call_and_its_size():
    with fake_driver.free_memory(1024 * KIB):
        with pytest.raises(CudaError, match="cuMemAlloc") as caught:
            sc.Cache("2MiB", device="cuda:0")
        sc.Cache("1MiB", device="cuda:0").close()
    assert "CUDA_ERROR_OUT_OF_MEMORY" in str(caught.value)
    assert caught.match(r"2,?097,?152|2 ?MiB")


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_use_during_capture_is_refused_and_leaves_the_capture_intact(each_cache, use):
    x = on_device(X)
    put(each_cache, 0, x)
    get(each_cache, 0)
    with cupy.cuda.Stream() as side, side.capturing(), pytest.raises(CudaError, match="captur"):
        use(each_cache, x)
    assert len(each_cache) == 1
    assert_holds(get(each_cache, 0), X)


def test_first_use_during_capture_leaves_the_capture_intact(each_cache):
    x = on_device(X)
    with cupy.cuda.Stream() as side, side.capturing(), pytest.raises(CudaError, match="captur"):
        put(each_cache, 0, x)


def test_capture_on_another_stream_is_left_intact(each_cache):
    put(each_cache, 0, on_device(X))
    hit = get(each_cache, 0)
    with cupy.cuda.Stream().capturing():
        each_cache.stats()
        assert put(each_cache, 1, "host")
        assert get(each_cache, 1) == "host"
    assert_holds(hit, X)

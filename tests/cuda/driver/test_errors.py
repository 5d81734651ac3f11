"""What cannot be done is refused with a message that says why."""

import cupy
import fake_driver
import pytest
from samples import KIB, assert_holds, get, noise, on_device, put

import servecore as sc
from servecore.errors import CudaError

X = noise((6, 2 * KIB))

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
def test_use_during_capture_is_refused_and_leaves_the_capture_intact(either, use):
    x = on_device(X)
    put(either, 0, x)
    get(either, 0)
    with cupy.cuda.Stream() as side, side.capturing(), pytest.raises(CudaError, match="captur"):
        use(either, x)
    assert len(either) == 1
    assert_holds(get(either, 0), X)


def test_first_use_during_capture_leaves_the_capture_intact(either):
    x = on_device(X)
    with cupy.cuda.Stream() as side, side.capturing(), pytest.raises(CudaError, match="captur"):
        put(either, 0, x)


def test_capture_on_another_stream_is_left_intact(either):
    put(either, 0, on_device(X))
    hit = get(either, 0)
    with cupy.cuda.Stream().capturing():
        either.stats()
        assert put(either, 1, "host")
        assert get(either, 1) == "host"
    assert_holds(hit, X)

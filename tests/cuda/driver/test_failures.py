"""Whichever driver call fails, the error names it, and nothing wrong is stored or leaked."""

import cupy
import fake_driver
import numpy as np
import pytest
from samples import KIB, assert_holds, get, on_device, put, random_array

from servecore import _core
from servecore.errors import CudaError

ROWS = random_array((6, 2 * KIB))

# Each prepare_ function returns an operation and a check. The check is told whether the operation
# raised.


def prepare_put(cache, parts):
    response = [on_device(*part) for part in parts]

    def check(failed):
        assert len(cache) == (not failed)
        assert (cache.stats().used_bytes == 0) is failed
        if not failed:
            assert_all_hold(get(cache, 0), parts)

    return lambda: put(cache, 0, response), check


def prepare_get(cache, parts):
    put(cache, 0, [on_device(*part) for part in parts])
    return (
        lambda: assert_all_hold(get(cache, 0), parts),
        lambda failed: assert_all_hold(get(cache, 0), parts),
    )


def prepare_key(cache, parts):
    request = [on_device(*part) for part in parts]
    put(cache, request, "stored")

    def look_up(failed=False):
        assert get(cache, request) == "stored"

    return look_up, look_up


def prepare_rows(cache, host):
    flip = cache.memoize_rows("x")(lambda x: x[:, ::-1])
    flip(on_device(ROWS))

    def run(failed=False):
        assert_holds(flip(cupy.asarray(host)), host[:, ::-1])

    return run, run


def assert_all_hold(found, parts):
    for array, part in zip(found, parts, strict=True):
        assert_holds(array, *part)


FEW = [(random_array(3 * KIB), 0), (random_array(40), 0), (random_array(2 * KIB), 1)]
MANY = [(row, 0) for row in ROWS]
SCENARIOS = {
    "put of few": (prepare_put, FEW),
    "put of many": (prepare_put, MANY),
    "get of few": (prepare_get, FEW),
    "get of many": (prepare_get, MANY),
    "key": (prepare_key, FEW),
    "rows": (prepare_rows, np.concatenate([ROWS, ROWS[:, ::-1]])),
}

# These failures need not raise. Cleanup has no caller to report to, and a copy also works without
# page-locked memory.
MAY_BE_SILENT = {
    *("cuCtxPushCurrent", "cuCtxPopCurrent", "cuThreadExchangeStreamCaptureMode"),
    *("cuCtxGetCurrent", "cuCtxSetCurrent", "cuEventQuery", "cuEventSynchronize"),
    *("cuMemHostRegister", "cuMemHostGetDevicePointer"),
}


def attempt(cache, scenario, function, nth):
    """Run a scenario with one failure, and return the calls that it made."""
    prepare, parts = scenario
    operation, check = prepare(cache, parts)
    message = None
    with cupy.cuda.Stream(), fake_driver.failing(function, nth) as calls:
        try:
            operation()
        except CudaError as error:
            message = str(error)
    if message is not None:
        assert function in message
        assert "CUDA_ERROR_UNKNOWN" in message
    elif calls["injected failures"]:
        assert function in MAY_BE_SILENT
    check(message is not None)

    # Work that a failure left queued would now write to, or read from, another entry.
    cache.evict(len(cache))
    put(cache, "next", on_device(~ROWS))
    fake_driver.finish_all()
    assert_holds(get(cache, "next"), ~ROWS)
    cache.evict(len(cache))
    assert (cache.stats().used_bytes, fake_driver.take_misuses()) == (0, [])
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_failure_of_any_call_is_named_and_leaves_no_trace(open_cache, scenario):
    cache = open_cache("1MiB")
    for _ in range(2):
        usual = attempt(cache, scenario, "no function", 1)
    failures = [(name, n + 1) for name in _core.CUDA_FUNCTIONS for n in range(usual[name])]
    assert len(failures) > 3
    for function, nth in failures:
        try:
            attempt(cache, scenario, function, nth)  # may grow a pool, once
            with fake_driver.counting() as calls:
                attempt(cache, scenario, function, nth)
            assert calls["live events"] == 0
            assert calls["live pinned bytes"] <= 0
        except AssertionError as error:
            error.add_note(f"after call {nth} to {function} failed")
            raise


def test_failure_to_get_staging_memory_is_named_and_recovered_from(each_cache):
    flip = each_cache.memoize_rows("x")(lambda x: x[:, ::-1])
    x = on_device(ROWS)
    flip(x)
    with fake_driver.failing("cuMemHostAlloc"), pytest.raises(CudaError, match="cuMemHostAlloc"):
        for _ in range(500):
            with cupy.cuda.Stream():  # each gather stays pending, and holds its buffer
                flip(x)
    assert_holds(flip(x), ROWS[:, ::-1])
    each_cache.clear()
    fake_driver.finish_all()
    assert each_cache.stats().used_bytes == 0


def test_entry_survives_a_library_that_is_out_of_memory(each_cache, monkeypatch):
    def refuse(shape, dtype):
        raise RuntimeError("CUDA out of memory")  # as PyTorch's and JAX's errors are

    put(each_cache, 0, on_device(ROWS))
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="out of memory"):
        patch.setattr(cupy, "empty", refuse)
        get(each_cache, 0)
    assert_holds(get(each_cache, 0), ROWS)

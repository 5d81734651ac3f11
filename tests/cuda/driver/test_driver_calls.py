"""A hit makes few driver calls, and leaves the thread's context and other streams' graphs alone."""

from ctypes import byref, c_int, c_size_t

import cupy
import fake_driver
import pytest
from fake_driver import CONTEXTS, call
from samples import KIB, assert_holds, get, on_device, put, random_array

MOST_CALLS = 12
X = random_array(20 * KIB)


def total(calls):
    return sum(count for name, count in calls.items() if name.startswith("cu"))


def current_context():
    handle = c_size_t()
    assert call("cuCtxGetCurrent", byref(handle)) == 0
    return handle.value


@pytest.mark.parametrize("tensors", [1, 2, 6])
@pytest.mark.parametrize("size", [0, 100, 20 * KIB], ids=["host key", "compared", "hashed"])
def test_hit_makes_at_most_twelve_calls(each_cache, threads, size, tensors):
    request = on_device(random_array(size)) if size else "request"
    put(each_cache, request, [on_device(X)] * tensors)

    def hit():
        with fake_driver.counting() as calls:
            found = get(each_cache, request)
        assert_holds(found[-1], X)
        return calls

    def hit_in_a_new_thread():
        hit()  # fills the pools
        return [hit() for _ in range(3)]

    for calls in threads.start(hit_in_a_new_thread).result():
        assert total(calls) <= MOST_CALLS, calls
        assert calls["cuEventCreate"] == calls["cuCtxPushCurrent"] == 0


def test_calls_do_not_grow_with_the_copies_that_are_pending(each_cache):
    put(each_cache, 0, on_device(X))
    for _ in range(2):  # the first round fills the pools
        with fake_driver.counting() as calls:
            hits = [get(each_cache, 0) for _ in range(20)]
        assert_holds(hits[-1], X)
        each_cache.stats()
    assert total(calls) <= 20 * 8


def test_batch_of_hits_makes_at_most_twelve_calls(each_cache):
    flip, host = each_cache.memoize_rows("x")(lambda x: x[:, ::-1]), random_array((16, 2 * KIB))
    x = on_device(host)
    for _ in range(3):
        with fake_driver.counting() as calls:
            output = flip(x)
        assert_holds(output, host[:, ::-1])
    assert total(calls) <= MOST_CALLS, calls


@pytest.mark.parametrize("tensor_device", [0, 1])
@pytest.mark.parametrize("context", [*CONTEXTS, "none"])
def test_threads_context_and_capture_mode_are_restored(each_cache, threads, context, tensor_device):
    x, handle = on_device(X, tensor_device), CONTEXTS.get(context, 0)

    def use():
        assert call("cuCtxSetCurrent", handle) == 0
        put(each_cache, x, x)
        assert_holds(get(each_cache, x), X, tensor_device)
        each_cache.stats()
        mode = c_int(0)
        assert call("cuThreadExchangeStreamCaptureMode", byref(mode)) == 0
        return current_context(), mode.value

    each_cache.key(x, model="m")  # installs the driver
    left, mode = threads.start(use).result()
    # A thread with no context may be given device 0's, as the CUDA runtime would give it.
    assert left in ([handle] if handle else [0, CONTEXTS["cuda:0"]])
    assert mode == 0


@pytest.mark.parametrize("tensor_device", [0, 1])
def test_hits_and_puts_leave_another_streams_capture_intact(each_cache, tensor_device):
    x = on_device(X, tensor_device)
    with cupy.cuda.Stream().capturing():
        for request in x, x[:8], "host":
            assert put(each_cache, request, [x] * 6)
            hits = [get(each_cache, request) for _ in range(40)]  # more than the pools hold
            assert_holds(hits[-1][5], X, tensor_device)

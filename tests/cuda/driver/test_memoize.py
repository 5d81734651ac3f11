"""Memoized functions take and return device tensors, and callers share one computation."""

import asyncio
import threading

import cupy
import pytest
from cupy import Stream
from samples import KIB, assert_holds, on_device, random_array
from waiting import DEADLINE, eventually

X = random_array(20 * KIB)


def test_function_runs_once_for_equal_tensors_on_any_stream(each_cache):
    @each_cache.memoize
    def flip(x):
        return cupy.ascontiguousarray(x[::-1])

    for host in X, X, ~X, X:
        with Stream():
            assert_holds(flip(cupy.asarray(host)), host[::-1])
    assert (flip.cache_info().hits, flip.cache_info().misses) == (2, 2)


def test_coroutines_share_one_computation(each_cache):
    calls = []

    @each_cache.memoize
    async def flip(x):
        calls.append(None)
        await asyncio.sleep(0)
        return x[::-1]

    async def together():
        return await asyncio.gather(*(flip(cupy.asarray(X)) for _ in range(3)))

    for answer in asyncio.run(together()):
        assert_holds(answer, X[::-1])
    assert len(calls) == 1


@pytest.mark.parametrize("size", ["1MiB", "16KiB"], ids=["stored", "too large to store"])
@pytest.mark.parametrize("by_rows", [False, True], ids=["whole", "rows"])
def test_each_waiter_gets_its_own_copy_on_its_own_stream(open_cache, threads, size, by_rows):
    cache, proceed, calls = open_cache(size), threading.Event(), []
    host = random_array((2, 20 * KIB))

    @(cache.memoize_rows("x") if by_rows else cache.memoize)
    def compute(x):
        calls.append(None)
        assert proceed.wait(DEADLINE)
        return cupy.asarray(~host)

    def ask():
        with Stream() as side:
            answer = compute(on_device(host))
            assert_holds(answer, ~host)
            answer.set(host)
            side.synchronize()

    callers = [threads.start(ask) for _ in range(3)]
    eventually(lambda: cache.stats().misses >= len(callers) * (len(host) if by_rows else 1))
    threads.settle()
    proceed.set()
    for caller in callers:
        caller.result()
    assert len(calls) == 1

"""A tensor is right when another thread, with another stream, computes or stores it."""

import contextlib
import gc
from functools import partial

import cupy
import fake_driver
import pytest
from cupy import Stream
from samples import KIB, assert_holds, on_device, random_array
from waiting import DEADLINE, eventually

import servecore as sc

HOST = random_array((6, 2 * KIB))
# The first caller runs the batch, which starts when the second caller has filled it.
IN_PAIRS = sc.Batching(max_size=2, max_wait=DEADLINE)


@pytest.fixture
def behind_a_runner(each_cache, threads):
    """Return `second()`, whose missing row is computed by `first()`'s thread, on its stream."""

    def behind_a_runner(first, second):
        def run():
            with Stream():
                first()

        misses = each_cache.stats().misses
        runner = threads.start(run)
        eventually(lambda: each_cache.stats().misses > misses)
        threads.settle()
        try:
            return second()
        finally:
            runner.result()

    return behind_a_runner


@pytest.mark.parametrize("hits", [0, 2])
@pytest.mark.parametrize("as_list", [False, True], ids=["tensor", "list"])
def test_output_that_a_runner_filled_belongs_to_the_callers_stream(
    each_cache, behind_a_runner, as_list, hits
):
    @each_cache.memoize_rows("x", batch=IN_PAIRS)
    def flip(x):
        flipped = x[:, ::-1]
        return [flipped[row] for row in range(len(x))] if as_list else flipped

    flip(on_device(HOST[:2]))
    host = HOST[2 - hits : 3]
    with Stream():
        output = behind_a_runner(lambda: flip(on_device(HOST[5:])), lambda: flip(on_device(host)))
        copies = [output[row].copy() for row in range(len(host))]
        del output  # if it were the runner's, its memory would now be reused under the copies
        gc.collect()
        for copy, row in zip(copies, host, strict=True):
            assert_holds(copy, row[::-1])


def test_stream_that_was_current_at_the_lookup_is_not_used_again(each_cache):
    with contextlib.ExitStack() as stack:

        @each_cache.memoize_rows("numbers")
        def make(numbers):
            if numbers == [2]:
                stack.enter_context(first.capturing())
                stack.enter_context(Stream())
            return cupy.asarray(HOST[numbers])

        first = stack.enter_context(Stream())
        make([0, 1])
        assert_holds(make([0, 1, 2]), HOST[:3])


@pytest.mark.parametrize("by_rows", [False, True], ids=["whole", "rows"])
def test_queued_write_to_the_disk_has_the_tensor_as_it_was_put(tmp_path, by_rows):
    buffer, disk = cupy.empty(HOST.shape, HOST.dtype), sc.Disk(tmp_path, size="16MiB")
    calls = []

    def compute(rows):
        calls.append(rows)
        buffer.set(HOST)
        return buffer

    for _ in range(2):
        with sc.Cache("1MiB", disk=disk) as cache, Stream():
            decorate = partial(cache.memoize_rows, "rows") if by_rows else cache.memoize
            assert_holds(decorate(version=1)(compute)([*range(6)]), HOST)
            buffer.set(~HOST)
            fake_driver.finish_all()
    assert len(calls) == 1

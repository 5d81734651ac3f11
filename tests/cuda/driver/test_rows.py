"""A batch's rows are hashed in one launch, and gathered in one."""

import contextlib

import cupy
import fake_driver
import numpy as np
import pytest
from cupy import Stream
from samples import KIB, assert_holds, on_device, random_array

import servecore as sc


class Inverter:
    """A model that inverts bits, and records the first byte of each row that it is given."""

    def __init__(self, cache, **options):
        self.batches = []
        self.run = cache.memoize_rows("x", **options)(self._run)

    def _run(self, x):
        host = x.get()
        self.batches.append(host[:, 0].tolist())
        with x.device:
            return cupy.asarray(~host)

    def check(self, host, device=0):
        assert_holds(self.run(on_device(host, device)), ~host, device)


def batch(numbers, width=2 * KIB):
    rows = np.stack([random_array(width, seed=number) for number in numbers])
    rows[:, 0] = numbers
    return rows


@pytest.mark.parametrize("width", [1, KIB, KIB + 1, 33 * KIB + 3, 300 * KIB])
def test_only_new_distinct_rows_are_computed(each_cache, width):
    model = Inverter(each_cache)
    for numbers in [1, 2, 1], [3, 2, 4, 4, 1, 5, 6, 7], [7, 6, 5, 4, 3, 2, 1], [2]:
        with Stream():
            model.check(batch(numbers, width))
    assert model.batches == [[1, 2], [3, 4, 5, 6, 7]]


def test_batch_of_hits_takes_one_launch_to_hash_and_one_to_gather(each_cache):
    model, host = Inverter(each_cache), batch(range(32))
    model.check(host)
    with fake_driver.counting() as calls:
        output = model.run(cupy.asarray(host[::-1]))
    assert (calls["hash_leaves"], calls["copy_pieces"], calls["cuMemcpyAsync"]) == (1, 1, 0)
    assert_holds(output, ~host[::-1])


def test_driver_calls_do_not_grow_with_the_rows_that_miss(each_cache):
    model = Inverter(each_cache)
    model.check(batch(range(32)))
    with fake_driver.counting() as calls:
        model.check(batch(range(16, 80)))
    assert calls["hash_leaves"] == 1
    assert calls["cuLaunchKernel"] + calls["cuMemcpyAsync"] <= 4  # hash, gather, place, store
    assert calls["cuStreamSynchronize"] + calls["cuEventSynchronize"] <= 4


@pytest.mark.parametrize(("width", "exact"), [(KIB, False), (2 * KIB, True)])
def test_rows_that_are_compared_reach_the_host_in_one_copy(open_cache, width, exact):
    model, host = Inverter(open_cache("1MiB", exact=exact)), batch(range(16), width)
    model.check(host)
    with fake_driver.counting() as calls:
        model.run(cupy.asarray(host))
    assert (calls["hash_leaves"], calls["cuMemcpyAsync"]) == (0, 1)
    assert calls["bytes to host"] == host.nbytes


def test_rows_on_another_device_are_other_rows(each_cache):
    model = Inverter(each_cache)
    for device, count in (0, 6), (1, 6), (1, 8), (0, 6):
        model.check(batch(range(count)), device)
    assert model.batches == [list(range(6)), list(range(6)), [6, 7]]


def test_strided_columns_go_in_and_come_out(each_cache):
    flip = each_cache.memoize_rows("x")(lambda x: x[:, ::-1])
    for numbers in [1, 2, 3], [3, 4, 1, 5, 2, 6]:
        host = batch(numbers)
        assert_holds(flip(cupy.asarray(host.T).T), host[:, ::-1])
    assert flip.cache_info().hits == 3


def test_output_mixes_host_and_device_columns(each_cache, assert_same):
    @each_cache.memoize_rows("x", "names")
    def describe(x, names, shared):
        return {"same": x, "first": x[:, 0], "none": x[:, :0], "host": (x.get()[:, :3], names)}

    for numbers, seed in ([1, 2], 0), ([2, 3, 1, 3, 4, 5], 0), ([1], 1):
        host, names = batch(numbers), [str(number) for number in numbers]
        output = describe(cupy.asarray(host), names, cupy.asarray(random_array(2 * KIB, seed=seed)))
        for name, expected in ("same", host), ("first", host[:, 0]), ("none", host[:, :0]):
            assert_holds(output[name], expected)
        assert_same(output["host"], (host[:, :3].copy(), names))
    assert describe.cache_info().hits == 2


def test_list_holds_device_rows_of_any_length(each_cache):
    flip = each_cache.memoize_rows("items")(lambda items: [item[::-1] for item in items])
    for sizes in [5, 2000], [2000, 7, 5, 7]:
        answers = flip([cupy.asarray(random_array(size)) for size in sizes])
        for answer, size in zip(answers, sizes, strict=True):
            assert_holds(answer, random_array(size)[::-1])
    assert flip.cache_info().hits == 2


def test_padding_under_a_device_mask_is_left_out(each_cache):
    first = each_cache.memoize_rows("ids", mask="mask")(lambda ids, mask: ids[:, 0])
    for length in 4, 400:
        ids = np.pad(np.array([[5, 6, 0], [7, 8, 9]]), [(0, 0), (0, length - 3)])
        assert_holds(first(cupy.asarray(ids), cupy.asarray(ids != 0)), ids[:, 0])
    assert first.cache_info().hits == 2


def test_rows_are_not_reused_under_a_pending_gather(open_cache):
    model, host = Inverter(open_cache("128KiB")), batch(range(8), 8 * KIB)
    model.check(host)
    with Stream() as side:
        output = model.run(cupy.asarray(host))
    for start in 10, 30:
        model.check(batch(range(start, start + 16), 8 * KIB))
    with side:
        assert_holds(output, ~host)


def test_hits_survive_being_evicted_by_their_own_batch(open_cache):
    model = Inverter(open_cache("64KiB"))
    for numbers in range(5), range(24), range(24):
        model.check(batch(numbers, 8 * KIB))


def test_functions_output_may_be_overwritten_once_the_call_returns(each_cache):
    host, buffer = batch(range(6)), cupy.empty((6, 2 * KIB), np.uint8)

    @each_cache.memoize_rows("x")
    def reuse_buffer(x):
        buffer.set(~host)
        return buffer

    with Stream():
        output = reuse_buffer(cupy.asarray(host[[0, 1, 2, 3, 4, 5, 0]]))
        buffer.set(host)
        assert_holds(output, ~host[[0, 1, 2, 3, 4, 5, 0]])
    assert_holds(reuse_buffer(cupy.asarray(host)), ~host)


def test_output_with_the_wrong_number_of_rows_stores_nothing(each_cache):
    with pytest.raises(ValueError, match="rows"):
        each_cache.memoize_rows("x")(lambda x: x[1:])(cupy.asarray(batch(range(6))))
    assert (len(each_cache), each_cache.stats().used_bytes) == (0, 0)


def test_audit_compares_device_rows(each_cache):
    steady = Inverter(each_cache, audit=1.0)
    for _ in range(2):
        steady.check(batch([1, 2]))
    assert (steady.run.cache_info().audits, steady.run.cache_info().mismatches) == (2, 0)

    answers = [cupy.asarray(batch([number])) for number in (1, 2)]
    drifting = each_cache.memoize_rows("x", audit=1.0)(lambda x: answers.pop())
    drifting([0])
    with pytest.warns(sc.AuditWarning):
        assert_holds(drifting([0]), batch([2]))


@pytest.mark.parametrize("as_list", [False, True], ids=["tensor", "list"])
def test_function_may_change_the_current_stream(each_cache, as_list):
    with contextlib.ExitStack() as streams:

        @each_cache.memoize_rows("numbers")
        def make(numbers):
            streams.enter_context(Stream())
            rows = cupy.asarray(batch(numbers))
            return [rows[index] for index in range(len(rows))] if as_list else rows

        for numbers in [1, 2], [2, 3, 1, 4]:
            output = make(numbers)
            for index, expected in enumerate(batch(numbers)):
                assert_holds(output[index], expected)

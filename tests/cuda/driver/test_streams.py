"""Work is ordered on the caller's stream, and an entry's memory outlives every copy from it."""

import gc

import cupy
import fake_driver
import pytest
from cupy import Stream
from samples import KIB, assert_holds, get, on_device, put, random_array

import servecore as sc

FIRST, SECOND = random_array(150 * KIB), random_array(150 * KIB, seed=1)

# The driver may wait for the whole device in any of these.
DEVICE_WIDE = (
    *("cuMemAlloc", "cuMemFree", "cuMemHostAlloc"),
    *("cuMemHostRegister", "cuMemHostUnregister", "cuModuleLoadData"),
)

REMOVALS = {
    "put": lambda cache: None,
    "evict": lambda cache: cache.evict(),
    "delete": lambda cache: cache.delete(cache.key(0, model="m")),
    "clear": lambda cache: cache.clear(),
    "invalidate": lambda cache: cache.invalidate("m"),
}


@pytest.fixture
def full_cache(open_cache):
    """A cache that holds FIRST, and has no room for SECOND beside it."""
    cache = open_cache("256KiB")
    assert put(cache, 0, on_device(FIRST))
    return cache


def test_put_sees_a_queued_tensor_which_may_then_be_overwritten(each_cache):
    with Stream():
        x = cupy.asarray(FIRST)
        assert put(each_cache, 0, x)
    x.set(SECOND)
    assert_holds(x, SECOND)
    fake_driver.finish_all()
    assert_holds(get(each_cache, 0), FIRST)


def test_tensor_may_be_freed_straight_after_a_put_on_another_stream(each_cache):
    x = on_device(FIRST)
    with Stream(), fake_driver.counting() as calls:
        assert put(each_cache, 0, x)
        del x
    assert calls["live arrays"] == -1
    assert_holds(get(each_cache, 0), FIRST)


def test_get_on_another_stream_sees_the_whole_entry(each_cache):
    with Stream():
        put(each_cache, 0, [cupy.asarray(FIRST), cupy.asarray(SECOND)[::-1]])
    with Stream():
        first, second = get(each_cache, 0)
        assert_holds(first, FIRST)
        assert_holds(second, SECOND[::-1])


def test_get_queues_its_copy_on_the_callers_stream_and_does_not_wait(full_cache):
    with Stream() as side:
        with fake_driver.counting() as calls:
            hit = get(full_cache, 0)
        assert calls["cuStreamSynchronize"] == calls["cuEventSynchronize"] == 0
        assert not side.done
        assert_holds(hit, FIRST)


def test_hit_may_be_dropped_before_its_copy_runs(full_cache):
    with Stream():
        get(full_cache, 0)
    assert put(full_cache, 1, on_device(SECOND))


def test_entry_is_published_only_once_its_copy_is_done(each_cache, threads, wait_until_blocked):
    side = Stream()

    def store():
        with side:
            return put(each_cache, 0, cupy.asarray(FIRST))

    with side.stalled():
        storing = threads.start(store)
        wait_until_blocked()
        assert (get(each_cache, 0), len(each_cache)) == (None, 0)
        assert put(each_cache, 1, on_device(SECOND))
    assert storing.result()
    assert_holds(get(each_cache, 0), FIRST)
    assert_holds(get(each_cache, 1), SECOND)


@pytest.mark.parametrize("interrupt", [sc.Cache.clear, sc.Cache.close])
def test_put_in_progress_survives_the_end_of_its_cache(
    each_cache, threads, wait_until_blocked, interrupt
):
    x = on_device(FIRST)
    with cupy.cuda.get_current_stream().stalled():
        storing = threads.start(put, each_cache, 0, x)
        wait_until_blocked()
        interrupting = threads.start(interrupt, each_cache)
        threads.settle()
    interrupting.result()
    storing.result()
    assert each_cache.closed or get(each_cache, 0) is None


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_bytes_are_not_reused_until_every_pending_copy_has_read_them(full_cache, remove):
    hits = {}
    for side in Stream(), Stream():
        with side:
            hits[side] = get(full_cache, 0)
    remove(full_cache)
    assert put(full_cache, 1, on_device(SECOND))
    assert get(full_cache, 0) is None
    for side, hit in hits.items():
        with side:
            assert_holds(hit, FIRST)
    assert_holds(get(full_cache, 1), SECOND)


def test_host_response_waits_for_room_that_a_pending_copy_holds():
    with sc.Cache("256KiB") as cache:
        put(cache, 0, on_device(FIRST))
        hit = get(cache, 0)
        assert put(cache, 1, SECOND)
        assert_holds(hit, FIRST)


def test_entry_on_two_devices_is_held_until_both_have_read_it(open_cache):
    cache = open_cache("512KiB")
    put(cache, 0, [on_device(FIRST), on_device(SECOND, 1)])
    near, far = get(cache, 0)
    assert_holds(near, FIRST)
    cache.clear()
    assert cache.stats().used_bytes > 0
    assert_holds(far, SECOND, device=1)
    assert cache.stats().used_bytes == 0


def test_put_that_waits_for_room_blocks_no_other_thread(full_cache, threads, wait_until_blocked):
    x = on_device(SECOND)
    with Stream() as side, side.stalled():
        get(full_cache, 0)
        storing = threads.start(put, full_cache, 1, x)
        wait_until_blocked()
        assert full_cache.stats().inserts == 1
        assert get(full_cache, "absent") is None
    assert storing.result()


def test_every_put_that_needs_a_pending_copys_room_gets_it(full_cache, threads, wait_until_blocked):
    x = on_device(random_array(110 * KIB))
    with Stream() as side, side.stalled():
        get(full_cache, 0)
        first = threads.start(put, full_cache, 1, x)
        wait_until_blocked()
        second = threads.start(put, full_cache, 2, x)
        threads.settle()
    assert (first.result(), second.result()) == (True, True)


def test_close_that_waits_for_a_copy_blocks_no_other_thread(
    full_cache, threads, wait_until_blocked
):
    with Stream() as side:
        with side.stalled():
            hit = get(full_cache, 0)
            closing = threads.start(full_cache.close)
            wait_until_blocked()
        closing.result()
        assert_holds(hit, FIRST)


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "collected"])
def test_pending_copy_survives_the_end_of_its_cache(device, closed):
    cache = sc.Cache("1MiB", device=device)
    put(cache, 0, on_device(FIRST))
    with Stream():
        hit = get(cache, 0)
        if closed:
            cache.close()
        else:
            del cache
            gc.collect()
        assert_holds(hit, FIRST)


def test_close_gives_back_the_memory_that_a_pending_copy_held(device):
    with fake_driver.counting() as calls, sc.Cache("1MiB", device=device) as cache:
        put(cache, 0, on_device(FIRST))
        get(cache, 0)
    assert calls["live device bytes"] == calls["live registered bytes"] == 0


@pytest.mark.parametrize("size", ["16KiB", pytest.param("16MiB", marks=pytest.mark.slow)])
def test_pending_copies_are_bounded(open_cache, size):
    cache = open_cache(size)
    put(cache, 0, on_device(random_array(8)))
    with Stream(), fake_driver.counting() as calls:
        hits = [get(cache, 0) for _ in range(1200)]
        for hit in hits[::97]:
            assert_holds(hit, random_array(8))
    assert calls["live events"] <= 1025


def test_no_other_stream_is_ever_waited_for(each_cache):
    def work(seed):
        for size in 100, 50 * KIB:
            x = cupy.asarray(random_array(size, seed=seed))
            put(each_cache, x, [x] * 6)
            assert_holds(get(each_cache, x)[5], random_array(size, seed=seed))
        each_cache.stats()

    work(0)
    put(each_cache, 0, on_device(FIRST))
    with Stream() as side:
        get(each_cache, 0)
    get(each_cache, 0)
    with Stream():
        work(1)
        with fake_driver.counting() as calls:
            work(2)
    assert not side.done
    assert not cupy.cuda.get_current_stream().done
    assert [name for name in DEVICE_WIDE if calls[name]] == []

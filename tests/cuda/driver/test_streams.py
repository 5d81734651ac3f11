"""Work is ordered on the caller's stream, and bytes stay put until the copies of them are done."""

import gc

import cupy
import fake_driver
import pytest
from cupy import Stream
from samples import KIB, assert_holds, get, noise, on_device, put

import servecore as sc

FIRST, SECOND = noise(150 * KIB), noise(150 * KIB, seed=1)

# The driver may wait for the whole device in any of these.
DEVICE_WIDE = (
    *("cuMemAlloc", "cuMemFree", "cuMemHostAlloc", "cuMemFreeHost"),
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
def tight(open_cache):
    """A cache that holds FIRST, and has no room for SECOND beside it."""
    cache = open_cache("256KiB")
    assert put(cache, 0, on_device(FIRST))
    return cache


def test_put_sees_a_queued_tensor_which_may_then_be_overwritten(either):
    with Stream():
        x = cupy.asarray(FIRST)
        assert put(either, 0, x)
    x.set(SECOND)
    assert_holds(x, SECOND)
    fake_driver.finish_all()
    assert_holds(get(either, 0), FIRST)


def test_tensor_may_be_freed_straight_after_a_put_on_another_stream(either):
    x = on_device(FIRST)
    with Stream(), fake_driver.counting() as calls:
        assert put(either, 0, x)
        del x
    assert calls["live arrays"] == -1
    assert_holds(get(either, 0), FIRST)


def test_get_on_another_stream_sees_the_whole_entry(either):
    with Stream():
        put(either, 0, [cupy.asarray(FIRST), cupy.asarray(SECOND)[::-1]])
    with Stream():
        first, second = get(either, 0)
        assert_holds(first, FIRST)
        assert_holds(second, SECOND[::-1])


def test_get_queues_its_copy_on_the_callers_stream_and_does_not_wait(tight):
    with Stream() as side:
        with fake_driver.counting() as calls:
            hit = get(tight, 0)
        assert calls["cuStreamSynchronize"] == calls["cuEventSynchronize"] == 0
        assert not side.done
        assert_holds(hit, FIRST)


def test_hit_may_be_dropped_before_its_copy_runs(tight):
    with Stream():
        get(tight, 0)
    assert put(tight, 1, on_device(SECOND))


def test_entry_is_published_only_once_its_copy_is_done(either, threads, until_blocked):
    side = Stream()

    def store():
        with side:
            return put(either, 0, cupy.asarray(FIRST))

    with side.stalled():
        storing = threads.start(store)
        until_blocked()
        assert (get(either, 0), len(either)) == (None, 0)
        assert put(either, 1, on_device(SECOND))
    assert storing.result()
    assert_holds(get(either, 0), FIRST)
    assert_holds(get(either, 1), SECOND)


@pytest.mark.parametrize("interrupt", [sc.Cache.clear, sc.Cache.close])
def test_put_in_progress_survives_the_end_of_its_cache(either, threads, until_blocked, interrupt):
    x = on_device(FIRST)
    with cupy.cuda.get_current_stream().stalled():
        storing = threads.start(put, either, 0, x)
        until_blocked()
        interrupting = threads.start(interrupt, either)
        threads.settle()
    interrupting.result()
    storing.result()
    assert either.closed or get(either, 0) is None


@pytest.mark.parametrize("remove", REMOVALS.values(), ids=REMOVALS)
def test_bytes_are_not_reused_until_every_pending_copy_has_read_them(tight, remove):
    hits = {}
    for side in Stream(), Stream():
        with side:
            hits[side] = get(tight, 0)
    remove(tight)
    assert put(tight, 1, on_device(SECOND))
    assert get(tight, 0) is None
    for side, hit in hits.items():
        with side:
            assert_holds(hit, FIRST)
    assert_holds(get(tight, 1), SECOND)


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


def test_put_that_waits_for_room_blocks_no_other_thread(tight, threads, until_blocked):
    x = on_device(SECOND)
    with Stream() as side, side.stalled():
        get(tight, 0)
        storing = threads.start(put, tight, 1, x)
        until_blocked()
        assert tight.stats().inserts == 1
        assert get(tight, "absent") is None
    assert storing.result()


def test_every_put_that_needs_a_pending_copys_room_gets_it(tight, threads, until_blocked):
    x = on_device(noise(110 * KIB))
    with Stream() as side, side.stalled():
        get(tight, 0)
        first = threads.start(put, tight, 1, x)
        until_blocked()
        second = threads.start(put, tight, 2, x)
        threads.settle()
    assert (first.result(), second.result()) == (True, True)


def test_close_that_waits_for_a_copy_blocks_no_other_thread(tight, threads, until_blocked):
    with Stream() as side:
        with side.stalled():
            hit = get(tight, 0)
            closing = threads.start(tight.close)
            until_blocked()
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


@pytest.mark.parametrize("size", ["16KiB", "16MiB"])
def test_pending_copies_are_bounded(open_cache, size):
    cache = open_cache(size)
    put(cache, 0, on_device(noise(8)))
    with Stream(), fake_driver.counting() as calls:
        hits = [get(cache, 0) for _ in range(1200)]
        for hit in hits[::97]:
            assert_holds(hit, noise(8))
    assert calls["live events"] <= 1025


def test_no_other_stream_is_ever_waited_for(either):
    def work(seed):
        for size in 100, 50 * KIB:
            x = cupy.asarray(noise(size, seed=seed))
            put(either, x, [x] * 6)
            assert_holds(get(either, x)[5], noise(size, seed=seed))
        either.stats()

    work(0)
    put(either, 0, on_device(FIRST))
    with Stream() as side:
        get(either, 0)
    get(either, 0)
    with Stream():
        work(1)
        with fake_driver.counting() as calls:
            work(2)
    assert not side.done
    assert not cupy.cuda.get_current_stream().done
    assert [name for name in DEVICE_WIDE if calls[name]] == []

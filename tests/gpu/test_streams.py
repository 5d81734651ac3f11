"""Work is ordered on the caller's stream, whatever is still queued there or elsewhere."""

import types

import pytest

import servecore as sc

ELEMENTS = 1 << 20  # 4 MiB, an eighth of the cache


@pytest.fixture
def case(cache, stream_library, random_array):
    """Two idle streams, a tensor `x` that holds `old`, and a tensor `source` that holds `new`."""
    old, new = random_array(ELEMENTS), random_array(ELEMENTS)
    x, source = stream_library.upload(old), stream_library.upload(new)
    side, other = stream_library.stream(), stream_library.stream()
    # Loading a kernel or allocating may wait for the whole device, and so hide a race.
    for stream in (side, other):
        with stream_library.on(stream):
            stream_library.delay(0)
            key = cache.key(x, model="m")
            cache.put(key, x)
            first, second = cache.get(key), cache.get(key)
            first[:] = second
            first[:] = 0
        stream_library.wait()
    cache.clear()
    return types.SimpleNamespace(old=old, new=new, x=x, source=source, side=side, other=other)


@pytest.mark.parametrize("length", [16, ELEMENTS])
def test_key_sees_a_tensor_whose_kernel_is_still_queued(cache, stream_library, case, length):
    expected = cache.key(case.source[:length], model="m")
    with stream_library.on(case.side):
        stream_library.delay()
        case.x[:] = case.source
        assert stream_library.is_busy(case.side)
        assert cache.key(case.x[:length], model="m") == expected


def test_put_sees_the_finished_tensor_which_may_then_change(
    cache, stream_library, case, assert_same
):
    key = cache.key("request", model="m")
    with stream_library.on(case.side):
        stream_library.delay()
        case.x[:] = case.source
        assert stream_library.is_busy(case.side)
        assert cache.put(key, case.x)
        case.x[:] = 0
    with stream_library.on(case.other):
        assert_same(stream_library.download(cache.get(key)), case.new)


def test_an_entry_is_not_seen_before_it_is_whole(cache, stream_library, case, threads, assert_same):
    key = cache.key("request", model="m")

    def put_late():
        with stream_library.on(case.side):
            stream_library.delay()
            return cache.put(key, case.source)

    put = threads.start(put_late)
    with stream_library.on(case.other):
        while (found := cache.get(key)) is None:
            assert not put.done() or put.result()
        assert_same(stream_library.download(found), case.new)


def test_bytes_are_not_reused_under_a_pending_copy(cache, stream_library, case, assert_same):
    key = cache.key("request", model="m")
    assert cache.put(key, case.source)
    with stream_library.on(case.side):
        stream_library.delay(4)
        found = cache.get(key)
    assert cache.delete(key)
    with stream_library.on(case.other):
        assert stream_library.is_busy(case.side)
        for index in range(16):
            assert cache.put(cache.key(index, model="m"), case.x)
    stream_library.wait()
    assert cache.stats().evictions >= 8
    assert_same(stream_library.download(found), case.new)
    cache.clear()
    assert cache.stats().used_bytes == 0


def test_a_put_that_needs_the_room_waits_for_pending_copies(
    cache, stream_library, case, random_array
):
    first, second = (stream_library.upload(random_array(5 * ELEMENTS)) for _ in range(2))
    key = cache.key("first", model="m")
    assert cache.put(key, first)
    with stream_library.on(case.side):
        cache.get(key)  # so that the next get finds memory without allocating
        stream_library.wait()
        stream_library.delay(2)
        found = cache.get(key)
    with stream_library.on(case.other):
        assert stream_library.is_busy(case.side)
        assert cache.put(cache.key("second", model="m"), second)
    stream_library.wait()
    assert bool((found == first).all())


def test_close_waits_for_pending_copies(cache, stream_library, case, assert_same):
    key = cache.key("request", model="m")
    assert cache.put(key, case.source)
    with stream_library.on(case.side):
        stream_library.delay()
        found = cache.get(key)
        assert stream_library.is_busy(case.side)
        cache.close()
        assert_same(stream_library.download(found), case.new)


def test_nothing_waits_for_another_stream(cache, stream_library, case):
    with stream_library.on(case.other):
        stream_library.delay(8)
    with stream_library.on(case.side):
        key = cache.key(case.source, model="m")
        assert cache.put(key, case.x)
        assert cache.get(key) is not None
    assert stream_library.is_busy(case.other)
    stream_library.wait()


def test_the_disk_gets_the_finished_tensor(stream_library, case, tmp_path, assert_same):
    disk = sc.Disk(tmp_path, size="256MiB")
    with sc.Cache("32MiB", disk=disk) as cache, stream_library.on(case.side):
        stream_library.delay()
        case.x[:] = case.source
        assert cache.put(cache.key("request", model="m", version=1), case.x)
        case.x[:] = 0
    with sc.Cache("32MiB", disk=disk) as cache, stream_library.on(case.other):
        found = cache.get(cache.key("request", model="m", version=1))
        assert_same(stream_library.download(found), case.new)

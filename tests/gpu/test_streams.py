"""Work is ordered on the caller's stream, whatever is still queued there or elsewhere."""

import types

import pytest

ELEMENTS = 1 << 20  # 4 MiB, an eighth of the cache


@pytest.fixture
def scene(cache, streamed, noise):
    """Two idle streams, a tensor `x` that holds `old`, and a tensor `source` that holds `new`."""
    old, new = noise(ELEMENTS), noise(ELEMENTS)
    x, source = streamed.upload(old), streamed.upload(new)
    side, other = streamed.stream(), streamed.stream()
    # Loading a kernel or allocating may wait for the whole device, and so hide a race.
    for stream in (side, other):
        with streamed.on(stream):
            streamed.delay(0)
            key = cache.key(x, model="m")
            cache.put(key, x)
            first, second = cache.get(key), cache.get(key)
            first[:] = second
            first[:] = 0
        streamed.wait()
    cache.clear()
    return types.SimpleNamespace(old=old, new=new, x=x, source=source, side=side, other=other)


@pytest.mark.parametrize("length", [16, ELEMENTS])
def test_key_sees_a_tensor_whose_kernel_is_still_queued(cache, streamed, scene, length):
    expected = cache.key(scene.source[:length], model="m")
    with streamed.on(scene.side):
        streamed.delay()
        scene.x[:] = scene.source
        assert streamed.is_busy(scene.side)
        assert cache.key(scene.x[:length], model="m") == expected


def test_put_sees_the_finished_tensor_which_may_then_change(cache, streamed, scene, assert_same):
    key = cache.key("request", model="m")
    with streamed.on(scene.side):
        streamed.delay()
        scene.x[:] = scene.source
        assert streamed.is_busy(scene.side)
        assert cache.put(key, scene.x)
        scene.x[:] = 0
    with streamed.on(scene.other):
        assert_same(streamed.download(cache.get(key)), scene.new)


def test_an_entry_is_not_seen_before_it_is_whole(cache, streamed, scene, threads, assert_same):
    key = cache.key("request", model="m")

    def put_late():
        with streamed.on(scene.side):
            streamed.delay()
            return cache.put(key, scene.source)

    put = threads.start(put_late)
    with streamed.on(scene.other):
        while (found := cache.get(key)) is None:
            assert not put.done() or put.result()
        assert_same(streamed.download(found), scene.new)


def test_bytes_are_not_reused_under_a_pending_copy(cache, streamed, scene, assert_same):
    key = cache.key("request", model="m")
    assert cache.put(key, scene.source)
    with streamed.on(scene.side):
        streamed.delay(4)
        found = cache.get(key)
    assert cache.delete(key)
    with streamed.on(scene.other):
        assert streamed.is_busy(scene.side)
        for index in range(16):
            assert cache.put(cache.key(index, model="m"), scene.x)
    streamed.wait()
    assert cache.stats().evictions >= 8
    assert_same(streamed.download(found), scene.new)
    cache.clear()
    assert cache.stats().used_bytes == 0


def test_a_put_that_needs_the_room_waits_for_pending_copies(cache, streamed, scene, noise):
    first, second = (streamed.upload(noise(5 * ELEMENTS)) for _ in range(2))
    key = cache.key("first", model="m")
    assert cache.put(key, first)
    with streamed.on(scene.side):
        cache.get(key)  # so that the next get finds memory without allocating
        streamed.delay(2)
        found = cache.get(key)
    with streamed.on(scene.other):
        assert streamed.is_busy(scene.side)
        assert cache.put(cache.key("second", model="m"), second)
    streamed.wait()
    assert bool((found == first).all())


def test_close_waits_for_pending_copies(cache, streamed, scene, assert_same):
    key = cache.key("request", model="m")
    assert cache.put(key, scene.source)
    with streamed.on(scene.side):
        streamed.delay()
        found = cache.get(key)
        assert streamed.is_busy(scene.side)
        cache.close()
        assert_same(streamed.download(found), scene.new)


def test_nothing_waits_for_another_stream(cache, streamed, scene):
    with streamed.on(scene.other):
        streamed.delay(8)
    with streamed.on(scene.side):
        key = cache.key(scene.source, model="m")
        assert cache.put(key, scene.x)
        assert cache.get(key) is not None
    assert streamed.is_busy(scene.other)
    streamed.wait()

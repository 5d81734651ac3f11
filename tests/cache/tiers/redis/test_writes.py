"""Writes wait in a bounded queue, and deletions overtake them."""

import pytest
from waiting import eventually

import servecore as sc


def put(cache, request, response="answer"):
    return cache.put(cache.key(request, model="m"), response)


def delete(cache, request):
    return cache.delete(cache.key(request, model="m"))


def test_put_does_not_wait_for_the_server_and_flush_does(fleet):
    cache = fleet.host()
    with fleet.server.frozen():
        assert all(put(cache, n) for n in range(600))
        assert not cache.flush(timeout=0.01)
    assert cache.flush()
    assert len(fleet.names()) == cache.remote_stats().writes == 600


def test_writes_beyond_the_queue_are_dropped_and_flush_says_so(fleet):
    cache = fleet.host(queue_size=50_000)
    with fleet.server.frozen():
        for n in range(20):
            assert put(cache, n, bytes(10_000))
            assert cache.remote_stats().queued_bytes <= 50_000
    assert not cache.flush()
    stats = cache.remote_stats()
    assert (stats.writes, stats.dropped_writes, stats.queued_bytes) == (4, 16, 0)
    assert (len(fleet.names()), len(cache)) == (4, 20)
    assert cache.flush()


def test_flush_is_not_satisfied_by_a_later_write_that_is_cancelled(fleet, threads):
    cache = fleet.host()
    with fleet.server.frozen():
        put(cache, "early")
        flushed = threads.start(cache.flush, 0.3)
        threads.settle()
        put(cache, "late")
        deleted = threads.start(delete, cache, "late")
        threads.settle()
        assert cache.remote_stats().writes == 0
        assert not flushed.result()
    assert deleted.result()


def test_close_sends_what_is_queued(fleet):
    with fleet.host() as cache:
        for n in range(300):
            put(cache, n)
    assert len(fleet.names()) == 300


def test_cache_without_a_remote_tier_has_nothing_to_flush():
    with sc.Cache("1MiB") as cache:
        assert (cache.flush(), cache.remote_stats()) == (True, None)


def test_delete_affects_this_host_and_the_server_only(fleet):
    first, second = fleet.host(), fleet.host()
    fleet.put(first, "x", "answer")
    fleet.put(first, "y", "other")
    assert fleet.get(second, "x") == "answer"
    assert (delete(first, "x"), delete(first, "x")) == (True, False)
    assert [fleet.get(host, "x") for host in (first, fleet.host(), second)] == [
        None,
        None,
        "answer",
    ]
    assert fleet.get(second, "y") == "other"


def test_delete_reaches_an_entry_that_only_the_server_has(fleet):
    fleet.put(fleet.host(), "x", "answer")
    assert delete(fleet.host(), "x")
    assert fleet.names() == []


def test_delete_is_never_overtaken_by_its_queued_write(fleet):
    cache = fleet.host()
    for n in range(200):
        put(cache, n)
        assert delete(cache, n)
    assert cache.flush()
    assert fleet.names() == []


@pytest.mark.parametrize("count", [1, 5000])
def test_deletions_in_an_outage_are_delivered_after_it(fleet, count):
    link = fleet.link()
    cache = fleet.polling_host(link.url)
    fleet.put(cache, 0, "answer")
    with link.outage():
        for n in reversed(range(count)):
            delete(cache, n)
        assert not cache.flush()

    def is_delivered():
        assert fleet.get(cache, 0) is None
        return fleet.get(fleet.host(), 0) is None

    eventually(is_delivered)

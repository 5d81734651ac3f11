"""A host with a disk in front of Redis. A folder stands for a host."""

import asyncio
import socket

import pytest
from disk_caches import open_cache, query
from waiting import eventually

import servecore as sc


@pytest.fixture
def host(tmp_path, stack):
    def host(fleet, name="a", **settings):
        remote = fleet.remote(**settings)
        return stack.enter_context(open_cache(tmp_path / name, remote=remote, secret=fleet.secret))

    return host


def test_the_disk_is_asked_first_and_keeps_what_redis_answered(fleet, host, round_trips):
    def double(xs):
        return [2 * x for x in xs]

    async def triple(x):
        return 3 * x

    def use(cache):
        rows = cache.memoize_rows("xs", model="m", version=1)(double)
        answer = asyncio.run(cache.memoize(model="m", version=1)(triple)(1))
        assert (fleet.get(cache, "x"), rows([1, 2]), answer) == ("answer", [2, 4], 3)
        assert cache.flush()
        return cache.disk_stats().hits, cache.remote_stats().hits

    fleet.put(writer := host(fleet, "writer"), "x", "answer", ttl=3600)
    assert use(writer) == (0, 0)
    assert use(host(fleet)) == (0, 4)
    restarted = host(fleet)
    round_trips.clear()
    assert (use(restarted), round_trips) == ((4, 0), [])


def test_an_invalidation_while_the_host_was_down_reaches_its_disk(fleet, host):
    with host(fleet) as cache:
        fleet.put(cache, "x", "old")
        fleet.put(cache, "x", "other", model="n")
    fleet.host().invalidate("m")
    cache = host(fleet)
    assert (fleet.get(cache, "x"), fleet.get(cache, "x", model="n")) == (None, "other")
    assert cache.disk_stats().hits == 1


def test_removals_reach_both_tiers_and_spare_the_rest_of_memory(fleet, host):
    cache = host(fleet)
    for request, model in (("x", "m"), ("x", "n"), ("y", "n")):
        fleet.put(cache, request, "answer", model=model)
    cache.invalidate("m")
    assert cache.delete(cache.key("x", model="n"))
    assert len(cache) == 1
    for other in (cache, host(fleet), fleet.host()):
        assert (fleet.get(other, "x"), fleet.get(other, "x", model="n")) == (None, None)
        assert fleet.get(other, "y", model="n") == "answer"


def test_a_host_that_starts_without_redis_serves_its_disk_as_it_last_knew_it(
    start_fleet, host, tmp_path
):
    fleet = start_fleet()
    with host(fleet, sync_seconds=0.1) as cache:
        fleet.wait_until_connected(cache)
        eventually(lambda: cache.put(cache.key("x", model="m"), "old") and cache.flush())
        cache.put(cache.key("x", model="n"), "kept")
        fleet.host().invalidate("m")
        fleet.wait_for(cache, "x", None)
    fleet.server.stop()
    with open_cache(tmp_path / "a") as alone:
        for cache in (host(fleet), alone):
            assert (fleet.get(cache, "x"), fleet.get(cache, "x", model="n")) == (None, "kept")


def test_a_server_that_lost_its_invalidations_empties_the_disk(start_fleet, host):
    fleet = start_fleet()
    with host(fleet) as cache:
        fleet.put(cache, "x", "old")
    fleet.server.client.flushall()
    assert fleet.get(host(fleet), "x") is None


def test_a_folder_with_another_secret_is_refused_and_kept(fleet, host, tmp_path):
    with open_cache(tmp_path / "a") as cache:
        fleet.put(cache, "x", "answer")
    with pytest.raises(sc.InvalidConfig, match="first used with that same secret="):
        host(fleet)
    with open_cache(tmp_path / "a") as cache:
        assert fleet.get(cache, "x") == "answer"


def test_removals_that_redis_missed_are_sent_by_the_next_process(fleet, host, tmp_path):
    with host(fleet) as cache:
        for model in "mno":
            fleet.put(cache, "x", "old", model=model)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with host(fleet, url=f"redis://127.0.0.1:{closed.getsockname()[1]}") as cache:
            cache.invalidate("m")
            cache.delete(cache.key("x", model="n"))
    for cache in (restarted := host(fleet), fleet.host()):
        assert [fleet.get(cache, "x", model=model) for model in "mno"] == [None, None, "old"]
    assert restarted.flush()
    assert query(tmp_path / "a", "SELECT * FROM undelivered") == []

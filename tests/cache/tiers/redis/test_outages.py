"""A failing server costs a timeout and then nothing, is logged once, and is used again after."""

import asyncio
import contextlib
import logging

import pytest
from waiting import eventually

TIMEOUT = 0.1


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@contextlib.contextmanager
def slowed(link, pause, piece):
    link.pause, link.piece = pause, piece
    yield
    link.pause, link.piece = 0, 1 << 16


@pytest.mark.parametrize("fault", ["dead", "frozen", "slow", "cut"])
def test_outage_costs_one_attempt_is_logged_once_and_ends(start_fleet, round_trips, caplog, fault):
    fleet = start_fleet()
    link = fleet.link() if fault in ("slow", "cut") else None
    cache = fleet.polling_host(link and link.url, timeout=TIMEOUT)
    cache.put(cache.key("kept", model="m"), "answer")
    outages = {"slow": lambda: slowed(link, 3 * TIMEOUT, 1 << 16), "cut": lambda: link.outage()}
    with (outages.get(fault) or getattr(fleet.server, fault))():
        assert fleet.get(cache, "first") is None
        eventually(lambda: warnings_in(caplog))
        fleet.wait_until_connected(cache, False)
        round_trips.clear()
        rows = cache.memoize_rows("x", model="m", version=1)(lambda x: x)
        for n in range(20):
            assert cache.get_or_compute(cache.key(n, model="m"), lambda n=n: n) == n
            assert rows([n]) == [n]
        assert asyncio.run(cache.aget_or_compute(cache.key("async", model="m"), lambda: 1)) == 1
        assert round_trips == []
        assert fleet.get(cache, "kept") == "answer"
        assert (cache.stats().hits, cache.stats().misses) == (1, 42)
        assert not cache.flush()
    fleet.wait_until_connected(cache)
    fleet.wait_until_sharing(cache, cache_b := fleet.polling_host())
    fleet.wait_until_sharing(cache_b, cache)
    (message,) = warnings_in(caplog)
    assert (link or fleet.server).url.removeprefix("redis://") in message


def test_reply_that_trickles_is_given_up(fleet, threads):
    fleet.put(fleet.host(), "x", bytes(100_000))
    link = fleet.link()
    cache = fleet.polling_host(link.url, timeout=TIMEOUT, sync_seconds=2)

    def is_given_up():
        assert threads.start(fleet.get, cache, "x").result() is None
        return cache.stats().errors > 0

    with slowed(link, 0.005, 2):  # never silent for long, but the whole reply takes minutes
        eventually(is_given_up)


def test_cache_starts_without_its_server_and_finds_it_later(start_fleet, caplog):
    fleet = start_fleet()
    with fleet.server.dead():
        cache = fleet.host(sync_seconds=0.1)
        assert not cache.remote_stats().connected
        assert cache.get_or_compute(cache.key("x", model="m"), lambda: 1) == 1
        assert fleet.get(cache, "x") == 1
    fleet.wait_until_sharing(fleet.polling_host(), cache)
    assert len(warnings_in(caplog)) == 1


def test_restarted_server_is_used_again(start_fleet):
    fleet = start_fleet()
    first, second = fleet.polling_host(), fleet.polling_host()
    fleet.server.restart()
    fleet.wait_until_sharing(first, second)


def test_connection_closed_while_idle_costs_nothing(fleet, caplog):
    first, second = fleet.host(), fleet.host()
    fleet.put(first, "x", "answer")
    fleet.server.client.client_kill_filter(_type="normal")
    assert fleet.get(second, "x") == "answer"
    fleet.put(first, "y", "answer")
    assert warnings_in(caplog) == []


def test_full_server_refuses_writes_but_still_answers(start_fleet, caplog):
    fleet = start_fleet("--maxmemory-policy", "noeviction")
    cache = fleet.host()
    fleet.put(cache, "x", "answer")
    fleet.server.client.config_set("maxmemory", 1)
    for n in range(3):
        assert cache.put(cache.key(n, model="m"), n)
        assert not cache.flush()
    assert cache.remote_stats().dropped_writes == 3
    assert fleet.get(fleet.host(), "x") == "answer"
    assert len(warnings_in(caplog)) == 1
    fleet.server.client.config_set("maxmemory", 0)
    fleet.put(cache, "y", "answer")

"""An invalidation acts here at once and elsewhere soon, and nothing brings its entries back."""

import threading
import time

import pytest
from waiting import eventually

ENTRIES = [{"model": "m", "version": 1}, {"model": "m", "version": 2}, {"model": "other"}]


def assert_stays_gone(fleet, *hosts):
    """Once the hosts are sharing again, neither they nor a new one has the old answer."""
    fleet.wait_until_sharing(hosts[0], newcomer := fleet.polling_host())
    for host in hosts:
        fleet.wait_until_sharing(newcomer, host)
    assert {fleet.get(host, "x") for host in (*hosts, fleet.host())} == {None}


@pytest.mark.parametrize(
    ("invalidate", "left"),
    [
        (lambda cache: cache.invalidate("m", 1), [None, "old", "old"]),
        (lambda cache: cache.invalidate("m"), [None, None, "old"]),
        (lambda cache: cache.clear(), [None, None, None]),
    ],
    ids=["version", "model", "all"],
)
def test_invalidation_acts_here_at_once_and_elsewhere_within_the_bound(fleet, invalidate, left):
    here, there = fleet.host(), fleet.polling_host(sync_seconds=0.1)
    for entry in ENTRIES:
        fleet.put(here, "x", "old", **entry)
        fleet.wait_for(there, "x", "old", **entry)
    invalidate(here)
    for host in (here, fleet.host()):
        assert [fleet.get(host, "x", **entry) for entry in ENTRIES] == left
    time.sleep(0.1)
    fleet.wait_until_connected(there)  # at once, unless the machine has starved it
    assert [fleet.get(there, "x", **entry) for entry in ENTRIES] == left
    eventually(lambda: len(there) == left.count("old"))
    fleet.put(there, "x", "new", **ENTRIES[0])
    assert fleet.get(here, "x", **ENTRIES[0]) == "new"


def test_cache_clear_reaches_the_same_function_on_other_hosts(fleet):
    weights, hosts = ["old"], (fleet.host(), fleet.polling_host())
    first, second = (h.memoize(model="m", version=1)(lambda x: weights[0]) for h in hosts)
    fleet.put(hosts[0], "x", "spared", version=1)
    assert (first(1), second(1)) == ("old", "old")
    assert all(host.flush() for host in hosts)
    weights[0] = "new"
    first.cache_clear()
    assert first(1) == "new"
    eventually(lambda: second(1) == "new")
    assert fleet.get(fleet.host(), "x", version=1) == "spared"


def test_key_made_before_an_invalidation_neither_finds_nor_stores(fleet):
    here, there = fleet.host(), fleet.polling_host()
    fleet.put(there, "x", "old")
    keys = {host: host.key("x", model="m") for host in (here, there)}
    here.invalidate("m")
    fleet.wait_for(there, "x", None)
    fleet.put(fleet.host(), "x", "new")
    for host, key in keys.items():
        assert (host.get(key), host.put(key, "old"), host.flush()) == (None, False, True)
    assert fleet.get(fleet.host(), "x") == "new"


def test_answer_from_a_host_that_has_not_heard_is_not_taken(fleet):
    here, behind = fleet.host(), fleet.host()
    here.invalidate("m")
    fleet.put(behind, "x", "old")
    assert (fleet.get(here, "x"), fleet.get(fleet.host(), "x")) == (None, None)


def test_queued_write_keeps_the_epoch_that_it_was_made_under(fleet):
    cache = fleet.host()
    with cache._tiers.redis._write_queue.sending:  # holds the queue back
        cache.put(cache.key("x", model="m"), "old")
        cache.invalidate("m")
    assert cache.flush()
    assert (fleet.get(cache, "x"), fleet.get(fleet.host(), "x")) == (None, None)


def test_answer_fetched_across_an_invalidation_is_not_kept(fleet, threads):
    fleet.put(fleet.host(), "x", "old")
    cache = fleet.host()
    with fleet.server.frozen():
        calls = [threads.start(fleet.get, cache, "x")]
        threads.settle()
        calls.append(threads.start(cache.invalidate, "m"))
        threads.settle()
    for call in calls:
        call.result()
    assert fleet.get(cache, "x") is None


@pytest.mark.parametrize("others", [0, pytest.param(300, marks=pytest.mark.slow)])
def test_invalidations_in_an_outage_are_delivered_after_it(fleet, others):
    link = fleet.link()
    here, there = fleet.polling_host(link.url), fleet.polling_host()
    fleet.put(here, "x", "old")
    fleet.wait_for(there, "x", "old")
    with link.outage():
        here.invalidate("m")
        for n in range(others):
            here.invalidate(f"model {n}")
        assert not here.flush()
        assert (fleet.get(here, "x"), fleet.get(there, "x")) == (None, "old")

    def has_arrived():
        assert fleet.get(here, "x") is None
        return fleet.get(there, "x") is None

    eventually(has_arrived)
    assert_stays_gone(fleet, here, there)


def test_cut_off_host_serves_its_own_entries_until_it_reconnects(fleet):
    link = fleet.link()
    cut_off = fleet.polling_host(link.url)
    fleet.put(cut_off, "x", "old")
    fleet.put(cut_off, "x", "spared", model="other")
    with link.outage():
        fleet.host().invalidate("m")
        fleet.wait_until_connected(cut_off, False)
        assert fleet.get(cut_off, "x") == "old"
    fleet.wait_for(cut_off, "x", None)
    assert fleet.get(cut_off, "x", model="other") == "spared"


@pytest.mark.parametrize(
    "harm", [("DEL",), ("SET", "a string"), ("HSET", "junk", "junk"), ("HSET", "-1", "short")]
)
def test_losing_the_invalidation_hash_brings_nothing_back(fleet, harm):
    here, behind = fleet.polling_host(), fleet.polling_host((link := fleet.link()).url)
    fleet.put(behind, "x", "old")
    with link.outage():
        here.invalidate("m")
        fleet.server.run(harm[0], fleet.invalidations_key(), *harm[1:])
        assert fleet.get(fleet.host(), "x") is None
    fleet.wait_for(behind, "x", None)
    assert_stays_gone(fleet, here, behind)


def copies_of_the_hash(fleet):
    return sorted(fleet.server.client.keys(f"{fleet.prefix}:*:epochs*"))


def test_any_one_copy_of_the_hash_keeps_both_the_entries_and_the_invalidations(fleet):
    cache = fleet.host()
    fleet.put(cache, "x", "spared", model="other")
    copies = copies_of_the_hash(fleet)
    assert len(copies) == 8
    for survivor in copies:
        fleet.put(cache, "x", "old")
        fleet.server.client.delete(*{*copies} - {survivor})
        cache.invalidate("m")
        fleet.server.client.delete(*{*copies} - {survivor})
        newcomer = fleet.host()
        assert [fleet.get(newcomer, "x", model=m) for m in ("m", "other")] == [None, "spared"]
        assert (copies_of_the_hash(fleet), len(cache)) == (copies, 1)


def test_losing_every_copy_of_the_hash_brings_nothing_back(fleet):
    here, behind = fleet.host(), fleet.polling_host((link := fleet.link()).url)
    fleet.put(behind, "x", "old")
    with link.outage():
        here.invalidate("m")
        here.close()
        fleet.server.client.delete(*copies_of_the_hash(fleet))
    fleet.wait_for(behind, "x", None)
    assert_stays_gone(fleet, behind)


def test_server_that_turns_over_many_times_under_lru_resets_nobody(start_fleet):
    fleet = start_fleet("--maxmemory", "4mb", "--maxmemory-policy", "allkeys-lru")
    writer, idle = fleet.polling_host(), fleet.polling_host()
    fleet.put(idle, "x", "kept")
    for n in range(500):  # the server holds about 30 of these
        fleet.put(writer, n, bytes(70_000))
    assert fleet.server.client.info()["evicted_keys"] > 400
    fleet.wait_until_sharing(writer, idle)
    assert fleet.get(idle, "x") == "kept"


def test_server_without_the_copy_command_has_one_hash(start_fleet, caplog):
    fleet = start_fleet("--rename-command", "COPY", "")
    fleet.put(cache := fleet.host(), "x", "old")
    assert fleet.get(fleet.host(), "x") == "old"
    cache.invalidate("m")
    assert fleet.get(fleet.host(), "x") is None
    assert (len(copies_of_the_hash(fleet)), caplog.messages) == (1, [])


def test_long_sweep_does_not_delay_the_next_invalidation(fleet, monkeypatch):
    here, there = fleet.host(), fleet.polling_host()
    fleet.put(there, "x", "old")
    sweeping, finished = threading.Event(), threading.Event()

    def sweep(store, name):
        if threading.current_thread() is not threading.main_thread():
            sweeping.set()
            finished.wait()

    monkeypatch.setattr(type(there._store), "sweep", sweep)
    try:
        here.invalidate("unrelated")
        eventually(sweeping.is_set)
        here.invalidate("m")
        fleet.wait_for(there, "x", None)
    finally:
        finished.set()


def test_invalidation_hash_stays_bounded_however_many_names_are_invalidated(fleet, monkeypatch):
    monkeypatch.setattr("servecore.cache.tiers.redis.invalidation_sync.MAX_NAMES", 8)
    fleet.put(cache := fleet.host(), "x", "old")
    for model in ["m", *map(str, range(30))]:
        cache.invalidate(model)
        assert fleet.server.client.hlen(fleet.invalidations_key()) <= 9
        assert fleet.get(cache, "x") is None
    assert_stays_gone(fleet, cache)


@pytest.mark.parametrize("earlier", [False, True], ids=["first", "repeated"])
@pytest.mark.parametrize("method", ["invalidate", pytest.param("clear", marks=pytest.mark.slow)])
def test_server_restored_from_an_older_snapshot_brings_nothing_back(start_fleet, method, earlier):
    fleet = start_fleet()
    cache = fleet.polling_host()
    invalidate = cache.clear if method == "clear" else lambda: cache.invalidate("m")
    if earlier:
        invalidate()
    fleet.put(cache, "x", "old")
    fleet.server.client.save()
    invalidate()
    fleet.server.restart()
    assert len(fleet.names()) == 1

    def has_recovered():
        assert fleet.get(cache, "x") is None
        return fleet.get(fleet.host(), "x") is None

    eventually(has_recovered)
    assert_stays_gone(fleet, cache)


def test_invalidation_passes_through_a_full_server(start_fleet):
    fleet = start_fleet("--maxmemory-policy", "noeviction")
    here, there = fleet.polling_host(), fleet.polling_host()
    fleet.put(there, "x", "old")
    fleet.server.client.config_set("maxmemory", 1)
    here.invalidate("m")
    fleet.wait_for(there, "x", None)
    assert fleet.get(fleet.host(), "x") is None
    fleet.server.client.config_set("maxmemory", 0)
    assert_stays_gone(fleet, here, there)

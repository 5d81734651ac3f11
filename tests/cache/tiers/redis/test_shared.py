"""The workers of a host share one store, and so one view of the fleet's invalidations."""

import itertools
import threading

import pytest
from waiting import eventually

import servecore as sc
from servecore import cli
from servecore.cache.shared import segment
from servecore.cache.tiers.redis import invalidation_state


def test_one_workers_remote_hit_serves_the_others(fleet, name, round_trips):
    fleet.put(fleet.host(), "x", "answer")
    workers = [fleet.host(shared=name) for _ in range(2)]
    round_trips.clear()
    assert [fleet.get(worker, "x") for worker in workers] == ["answer"] * 2
    assert (len(round_trips), workers[1].stats().hits, workers[1].stats().misses) == (1, 2, 0)


def test_new_worker_costs_the_host_no_entry(fleet, name):
    (first := fleet.host(shared=name)).invalidate("m")
    fleet.put(first, "x", "answer")
    assert len(fleet.host(shared=name)) == 1


@pytest.mark.parametrize("other", [{"secret": b"another fleet's key"}, {"prefix": "other"}])
def test_segment_of_another_fleet_is_refused(fleet, name, other):
    fleet.host(shared=name)
    with pytest.raises(ValueError, match=name):
        fleet.host(shared=name, **other)
    with pytest.raises(ValueError, match=name):
        sc.Cache("4MiB", shared=name)


def test_invalidation_on_its_way_is_not_undone_by_another_workers_fetch(fleet, name, threads):
    link = fleet.link()
    first, second = (fleet.host(link.url, shared=name) for _ in range(2))
    fleet.put(first, "x", "old")
    with first._tiers.redis._invalidation_sync._lock:  # holds the delivery back
        invalidated = threads.start(first.invalidate, "m")
        fleet.wait_for(second, "x", None)
        assert fleet.get(second, "x") is None
    invalidated.result()
    assert fleet.get(second, "x") is None
    fleet.put(second, "x", "new")
    assert fleet.get(fleet.host(), "x") == "new"


@pytest.mark.slow
def test_workers_never_read_what_one_has_invalidated(fleet, name, threads):
    workers = [fleet.polling_host(shared=name) for _ in range(3)]
    weights, floor, stop = [0], [0], threading.Event()

    def read(worker):
        for n in itertools.cycle(range(4)):
            least, key = floor[0], worker.key(n, model="m")
            assert worker.get_or_compute(key, lambda: weights[0]) >= least
            worker.evict(2)
            if stop.wait(0.0005):
                return

    readers = [threads.start(read, worker) for worker in workers]
    try:
        for generation in range(1, 60):
            weights[0] = generation
            workers[generation % 3].invalidate("m")
            floor[0] = generation
            stop.wait(0.005)
    finally:
        stop.set()
    for reader in readers:
        reader.result()


def test_invalidation_outlives_the_worker_that_could_not_deliver_it(fleet, name):
    link = fleet.link()
    fleet.put(worker := fleet.host(link.url, shared=name), "x", "old")
    with link.outage():
        worker.invalidate("m")
        worker.close()
    assert fleet.get(fleet.host(), "x") == "old"
    assert fleet.get(fleet.host(link.url, shared=name), "x") is None
    assert fleet.get(fleet.host(), "x") is None


def test_segment_that_outlived_its_workers_catches_up(fleet, name):
    with fleet.host(shared=name) as worker:
        fleet.put(worker, "x", "old")
        fleet.put(worker, "x", "spared", model="other")
    fleet.host().invalidate("m")
    worker = fleet.host(shared=name)
    eventually(lambda: len(worker) == 1)
    assert (fleet.get(worker, "x"), fleet.get(worker, "x", model="other")) == (None, "spared")


def test_clear_from_the_command_line_reaches_the_fleet(fleet, name):
    worker, there = fleet.polling_host(shared=name), fleet.polling_host()
    fleet.put(worker, "x", "old")
    fleet.wait_for(there, "x", "old")
    assert cli.main(["cache", "clear", name]) == 0

    def has_arrived():
        assert fleet.get(worker, "x") is None
        return fleet.get(there, "x") is None

    eventually(has_arrived)


def test_fullest_invalidation_state_fits_its_segment(fleet, name):
    fleet.host(shared=name).close()
    store, settings = segment.attach(name)
    names = range(2**32 - invalidation_state.MAX_NAMES, 2**32)
    fullest = invalidation_state.InvalidationState(
        2**62,
        dict.fromkeys(names, bytes(16)),
        dict.fromkeys(names[: invalidation_state._MAX_PENDING + 1], 2**62),
        (bytes(16),) * invalidation_state._MAX_RETIRED,
    )
    invalidation_state.InvalidationTracker(store, offset=settings.invalidations_offset)._save(
        fullest
    )
    assert (
        invalidation_state.InvalidationTracker(store, offset=settings.invalidations_offset).read()
        == fullest
    )

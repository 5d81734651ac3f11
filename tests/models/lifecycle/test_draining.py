"""Draining, `stop` and `close`: a model is finalised once, after its last request."""

import concurrent.futures
import gc
import sys
import threading
import weakref

import pytest
from waiting import DEADLINE, eventually

import servecore as sc


@pytest.fixture
def held(lifecycle):
    lifecycle.load("m").result(DEADLINE)
    with lifecycle.acquire("m") as held:
        yield held


def wait_until_draining(lifecycle):
    eventually(lambda: lifecycle.state("m", 1) is sc.ModelState.UNLOADING)


def test_unload_completes_after_the_last_request(lifecycle, held, probe):
    with lifecycle.acquire("m"):
        unloads = [lifecycle.unload("m"), lifecycle.unload("m")]
        wait_until_draining(lifecycle)
        with pytest.raises(sc.ModelUnavailable):
            lifecycle.acquire("m")
        held.release()
        lifecycle.load("bystander").result(DEADLINE)
        assert not any(unloaded.done() for unloaded in unloads)
        assert probe.count("close m/1") == 0
    for unloaded in unloads:
        unloaded.result(DEADLINE)
        assert probe.count("close m/1") == 1


def test_swap_does_not_wait_for_requests_on_the_old_version(lifecycle, held):
    old = held.model
    lifecycle.load("m", [2]).result(DEADLINE)
    assert lifecycle.state("m", 1) is sc.ModelState.UNLOADING
    assert (held("this"), old.closes) == ("m/1 got this", 0)
    held.release()
    eventually(lambda: lifecycle.state("m", 1) is sc.ModelState.UNAVAILABLE)
    assert old.closes == 1


def test_unload_waits_for_an_instance_that_was_replaced_earlier(lifecycle, held, probe):
    lifecycle.load("m", [2]).result(DEADLINE)
    unloaded = lifecycle.unload("m")
    eventually(lambda: lifecycle.state("m", 2) is sc.ModelState.UNAVAILABLE)
    assert not unloaded.done()
    held.release()
    unloaded.result(DEADLINE)
    assert probe.count("close m/1") == 1


def test_late_finalisation_leaves_a_successor_of_the_same_number_ready(lifecycle, held):
    unloaded = lifecycle.unload("m")
    lifecycle.load("m").result(DEADLINE)
    held.release()
    unloaded.result(DEADLINE)
    assert lifecycle.state("m", 1) is sc.ModelState.READY
    with lifecycle.acquire("m") as successor:
        assert successor.closes == 0


def test_draining_takes_no_load_thread(open_lifecycle):
    lifecycle = open_lifecycle(load_threads=1)
    lifecycle.load("m").result(DEADLINE)
    with lifecycle.acquire("m"):
        unloading = lifecycle.unload("m")
        lifecycle.load("other").result(DEADLINE)
        assert lifecycle.state("m") is sc.ModelState.UNLOADING
        assert not unloading.done()


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_slow_finaliser_holds_no_lock(lifecycle, held, probe, threads, busy):
    def use_everything():
        lifecycle.load("other").result(DEADLINE)
        with lifecycle.acquire("other"), lifecycle.acquire("m") as new:
            return new.version, lifecycle.state("m", 1)

    pause = probe.pause_at("close m/1")
    if not busy:
        held.release()
    swapped = lifecycle.load("m", [2])
    if busy:
        swapped.result(DEADLINE)
        threads.start(held.release)
    pause.wait_until_reached()
    assert threads.start(use_everything).result(DEADLINE) == (2, sc.ModelState.UNLOADING)
    pause.resume()


def test_unload_is_not_done_while_the_finaliser_runs(lifecycle, probe):
    pause = probe.pause_at("close m/1")
    lifecycle.load("m")
    unloaded = lifecycle.unload("m")
    pause.wait_until_reached()
    assert not unloaded.done()


def test_failing_finaliser_is_logged_and_skips_no_other(lifecycle, probe, caplog):
    lifecycle.load("m", [1, 2]).result(DEADLINE)
    probe.fail("close m/1", "stuck device")
    lifecycle.unload("m").result(DEADLINE)
    assert sorted(probe.seen("close")) == ["close m/1", "close m/2"]
    assert lifecycle.live_states() == {}
    assert "stuck device" in caplog.text


def test_exception_in_a_block_releases_the_handle(lifecycle):
    lifecycle.load("m").result(DEADLINE)
    with pytest.raises(KeyError), lifecycle.acquire("m"):
        raise KeyError
    assert lifecycle.inflight() == {}


def test_unloaded_object_without_close_is_dropped(open_lifecycle):
    lifecycle = open_lifecycle(lambda name, version: threading.Event())
    lifecycle.load("m").result(DEADLINE)
    with lifecycle.acquire("m") as held:
        watcher = weakref.ref(held.model)
    del held
    lifecycle.unload("m").result(DEADLINE)
    gc.collect()
    assert watcher() is None


def test_unloading_an_unknown_model_does_nothing(lifecycle):
    lifecycle.unload("never").result(DEADLINE)
    assert lifecycle.states() == {}


def test_stop_refuses_new_requests_and_lets_others_finish(lifecycle, held):
    lifecycle.stop()
    with pytest.raises(sc.ModelUnavailable):
        lifecycle.acquire("m")
    assert (held("this"), held.closes) == ("m/1 got this", 0)


def test_close_waits_for_requests(lifecycle, held, probe, threads):
    closed = threads.start(lifecycle.close)
    wait_until_draining(lifecycle)
    assert not closed.done()
    held.release()
    closed.result()
    assert probe.count("close m/1") == 1


def test_close_names_what_outlasts_its_deadline(lifecycle, probe):
    lifecycle.load("finished").result(DEADLINE)
    lifecycle.load("straggler", [7]).result(DEADLINE)
    with lifecycle.acquire("straggler"):
        with pytest.raises(TimeoutError, match=r"straggler.*7"):
            lifecycle.close(timeout=0)
        eventually(lambda: probe.seen("close") == ["close finished/1"])
    eventually(lambda: probe.count("close straggler/7") == 1)


def test_load_that_outlasts_close_is_named_and_never_served(lifecycle, probe):
    pause = probe.pause_at("load straggler/1")
    loaded = lifecycle.load("straggler")
    pause.wait_until_reached()
    with pytest.raises(TimeoutError, match="straggler"):
        lifecycle.close(timeout=0)
    pause.resume()
    eventually(lambda: loaded.done() and not lifecycle.live_states())
    assert probe.count("close straggler/1") == 1


def test_close_leaves_no_future_pending(open_lifecycle, probe, threads):
    lifecycle = open_lifecycle(load_threads=1)
    pause = probe.pause_at("load m/1")
    futures = [
        lifecycle.load("m"),
        lifecycle.load("m", [2]),
        lifecycle.load("other"),
        lifecycle.unload("other"),
    ]
    pause.wait_until_reached()
    closed = threads.start(lifecycle.close)
    threads.settle()
    pause.resume()
    closed.result()
    assert all(future.done() for future in futures)
    assert len(probe.seen("close")) == len(probe.seen("load"))


def test_closed_lifecycle_has_no_threads_and_loads_nothing(lifecycle, probe):
    loaders = []
    probe.on("load m/1", lambda: loaders.append(threading.current_thread()))
    lifecycle.load("m").result(DEADLINE)
    lifecycle.close()
    lifecycle.close()
    eventually(lambda: not loaders[0].is_alive())
    with pytest.raises(sc.ModelUnavailable):
        lifecycle.load("late").result(DEADLINE)
    assert (probe.count("close m/1"), probe.count("load late/1")) == (1, 0)


def test_long_queue_is_completed_after_close_times_out(lifecycle, probe):
    pause = probe.pause_at("load m/1")
    futures = [lifecycle.load("m") for _ in range(sys.getrecursionlimit())]
    pause.wait_until_reached()
    with pytest.raises(TimeoutError):
        lifecycle.close(timeout=0)
    pause.resume()
    assert not concurrent.futures.wait(futures, DEADLINE).not_done


# Makes the garbage collector free the last handle on a replaced model at each allocation of a
# `load` call in turn. Its finaliser must not deadlock, whichever locks the thread holds.
FORGOTTEN_HANDLES = """
import gc
import servecore as sc

gc.freeze()
with sc.Lifecycle(lambda name, version: object()) as lifecycle:
    lifecycle.load("m").result()
    for allocations in range(1, 60):
        gc.disable()
        cycle = [lifecycle.acquire("m")]
        cycle.append(cycle)
        lifecycle.load("m").result()
        del cycle
        gc.set_threshold(gc.get_count()[0] + allocations)
        gc.enable()
        lifecycle.load("other").result()
        gc.collect()
    print(lifecycle.inflight())
"""


def test_forgotten_handle_may_be_collected_at_any_point(run_python):
    assert run_python(FORGOTTEN_HANDLES) == "{}"


def test_unload_waits_for_any_number_of_draining_versions(lifecycle):
    versions = range(1, sys.getrecursionlimit())
    lifecycle.load("m", versions).result(DEADLINE)
    first, *others = [lifecycle.acquire("m", version) for version in versions]
    unloaded = lifecycle.unload("m")
    lifecycle.load("m", [versions.stop]).result(DEADLINE)
    for held in others:
        held.release()
    eventually(lambda: len(lifecycle.live_states()["m"]) == 2)
    assert not unloaded.done()
    first.release()
    unloaded.result(DEADLINE)

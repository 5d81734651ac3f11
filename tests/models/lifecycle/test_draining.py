"""An instance is finalised once, after its last request; and stopping and closing."""

import concurrent.futures
import gc
import sys
import threading
import weakref

import pytest
from waiting import DEADLINE

import servecore as sc


@pytest.fixture
def held(life):
    life.load("m").result(DEADLINE)
    with life.acquire("m") as held:
        yield held


def wait_until_draining(life, eventually):
    eventually(lambda: life.state("m", 1) is sc.ModelState.UNLOADING)


def test_unload_completes_after_the_last_request(life, held, probe, eventually):
    with life.acquire("m"):
        unloads = [life.unload("m"), life.unload("m")]
        wait_until_draining(life, eventually)
        with pytest.raises(sc.ModelUnavailable):
            life.acquire("m")
        held.release()
        life.load("bystander").result(DEADLINE)
        assert not any(unloaded.done() for unloaded in unloads)
        assert probe.count("close m/1") == 0
    for unloaded in unloads:
        unloaded.result(DEADLINE)
        assert probe.count("close m/1") == 1


def test_swap_does_not_wait_for_requests_on_the_old_version(life, held, eventually):
    old = held.model
    life.load("m", [2]).result(DEADLINE)
    assert life.state("m", 1) is sc.ModelState.UNLOADING
    assert (held("this"), old.closes) == ("m/1 got this", 0)
    held.release()
    eventually(lambda: life.state("m", 1) is sc.ModelState.UNAVAILABLE)
    assert old.closes == 1


def test_unload_waits_for_an_instance_that_was_replaced_earlier(life, held, probe, eventually):
    life.load("m", [2]).result(DEADLINE)
    unloaded = life.unload("m")
    eventually(lambda: life.state("m", 2) is sc.ModelState.UNAVAILABLE)
    assert not unloaded.done()
    held.release()
    unloaded.result(DEADLINE)
    assert probe.count("close m/1") == 1


def test_late_finalisation_leaves_a_successor_of_the_same_number_ready(life, held):
    unloaded = life.unload("m")
    life.load("m").result(DEADLINE)
    held.release()
    unloaded.result(DEADLINE)
    assert life.state("m", 1) is sc.ModelState.READY
    with life.acquire("m") as successor:
        assert successor.closes == 0


def test_draining_takes_no_load_thread(open_lifecycle):
    life = open_lifecycle(load_threads=1)
    life.load("m").result(DEADLINE)
    with life.acquire("m"):
        life.unload("m")
        life.load("other").result(DEADLINE)


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
def test_slow_finaliser_holds_no_lock(life, held, probe, threads, busy):
    def use_everything():
        life.load("other").result(DEADLINE)
        with life.acquire("other"), life.acquire("m") as new:
            return new.version, life.state("m", 1)

    gate = probe.hold("close m/1")
    if not busy:
        held.release()
    swapped = life.load("m", [2])
    if busy:
        swapped.result(DEADLINE)
        threads.start(held.release)
    gate.wait_until_reached()
    assert threads.start(use_everything).result(DEADLINE) == (2, sc.ModelState.UNLOADING)
    gate.open()


def test_unload_is_not_done_while_the_finaliser_runs(life, probe):
    gate = probe.hold("close m/1")
    life.load("m")
    unloaded = life.unload("m")
    gate.wait_until_reached()
    assert not unloaded.done()


def test_failing_finaliser_is_logged_and_skips_no_other(life, probe, caplog):
    life.load("m", [1, 2]).result(DEADLINE)
    probe.fail("close m/1", "stuck device")
    life.unload("m").result(DEADLINE)
    assert sorted(probe.seen("close")) == ["close m/1", "close m/2"]
    assert life.live_states() == {}
    assert "stuck device" in caplog.text


def test_exception_in_a_block_lets_go(life):
    life.load("m").result(DEADLINE)
    with pytest.raises(KeyError), life.acquire("m"):
        raise KeyError
    assert life.inflight() == {}


def test_unloaded_object_without_close_is_dropped(open_lifecycle):
    life = open_lifecycle(lambda name, version: threading.Event())
    life.load("m").result(DEADLINE)
    with life.acquire("m") as held:
        watcher = weakref.ref(held.model)
    del held
    life.unload("m").result(DEADLINE)
    gc.collect()
    assert watcher() is None


def test_unloading_an_unknown_model_does_nothing(life):
    life.unload("never").result(DEADLINE)
    assert life.states() == {}


def test_stop_refuses_new_requests_and_lets_others_finish(life, held):
    life.stop()
    with pytest.raises(sc.ModelUnavailable):
        life.acquire("m")
    assert (held("this"), held.closes) == ("m/1 got this", 0)


def test_close_waits_for_requests(life, held, probe, threads, eventually):
    closed = threads.start(life.close)
    wait_until_draining(life, eventually)
    assert not closed.done()
    held.release()
    closed.result()
    assert probe.count("close m/1") == 1


def test_close_names_what_outlasts_its_deadline(life, probe, eventually):
    life.load("finished").result(DEADLINE)
    life.load("straggler", [7]).result(DEADLINE)
    with life.acquire("straggler"):
        with pytest.raises(TimeoutError, match=r"straggler.*7"):
            life.close(timeout=0.05)
        eventually(lambda: probe.seen("close") == ["close finished/1"])
    eventually(lambda: probe.count("close straggler/7") == 1)


def test_load_that_outlasts_close_is_named_and_never_served(life, probe, eventually):
    gate = probe.hold("load straggler/1")
    loaded = life.load("straggler")
    gate.wait_until_reached()
    with pytest.raises(TimeoutError, match="straggler"):
        life.close(timeout=0.05)
    gate.open()
    eventually(lambda: loaded.done() and not life.live_states())
    assert probe.count("close straggler/1") == 1


def test_close_leaves_no_future_pending(open_lifecycle, probe, threads):
    life = open_lifecycle(load_threads=1)
    gate = probe.hold("load m/1")
    futures = [life.load("m"), life.load("m", [2]), life.load("other"), life.unload("other")]
    gate.wait_until_reached()
    closed = threads.start(life.close)
    threads.settle()
    gate.open()
    closed.result()
    assert all(future.done() for future in futures)
    assert len(probe.seen("close")) == len(probe.seen("load"))


def test_closed_lifecycle_has_no_threads_and_loads_nothing(life, probe, eventually):
    loaders = []
    probe.on("load m/1", lambda: loaders.append(threading.current_thread()))
    life.load("m").result(DEADLINE)
    life.close()
    life.close()
    eventually(lambda: not loaders[0].is_alive())
    with pytest.raises(sc.ModelUnavailable):
        life.load("late").result(DEADLINE)
    assert (probe.count("close m/1"), probe.count("load late/1")) == (1, 0)


def test_long_queue_is_answered_after_close_gives_up(life, probe):
    gate = probe.hold("load m/1")
    futures = [life.load("m") for _ in range(sys.getrecursionlimit())]
    gate.wait_until_reached()
    with pytest.raises(TimeoutError):
        life.close(timeout=0)
    gate.open()
    assert not concurrent.futures.wait(futures, DEADLINE).not_done


# The collector finds the last handle on a replaced instance at each point of a call in turn.
FORGOTTEN_HANDLES = """
import faulthandler, gc
import servecore as sc

faulthandler.dump_traceback_later(10, exit=True)
gc.freeze()
with sc.Lifecycle(lambda name, version: object()) as life:
    life.load("m").result()
    for allocations in range(1, 60):
        gc.disable()
        cycle = [life.acquire("m")]
        cycle.append(cycle)
        life.load("m").result()
        del cycle
        gc.set_threshold(gc.get_count()[0] + allocations)
        gc.enable()
        life.load("other").result()
        gc.collect()
    print(life.inflight())
"""


def test_forgotten_handle_may_be_collected_at_any_point(run_python):
    assert run_python(FORGOTTEN_HANDLES) == "{}"


def test_unload_waits_for_any_number_of_draining_versions(life, eventually):
    versions = range(1, sys.getrecursionlimit())
    life.load("m", versions).result(DEADLINE)
    first, *others = [life.acquire("m", version) for version in versions]
    unloaded = life.unload("m")
    life.load("m", [versions.stop]).result(DEADLINE)
    for held in others:
        held.release()
    eventually(lambda: len(life.live_states()["m"]) == 2)
    assert not unloaded.done()
    first.release()
    unloaded.result(DEADLINE)

"""Loads: in parallel across models, in order within one, and all or nothing."""

import threading
from concurrent.futures import Future

import pytest
from waiting import DEADLINE

import servecore as sc


def test_load_defaults_to_version_one_then_to_what_is_served(lifecycle, ready):
    lifecycle.load("m").result(DEADLINE)
    assert ready(lifecycle) == [1]
    lifecycle.load("m", versions=[3, 5])
    lifecycle.load("m").result(DEADLINE)
    assert ready(lifecycle) == [3, 5]


def test_models_load_in_parallel_on_a_fixed_pool(open_lifecycle):
    together, loaders = threading.Barrier(3), set()

    def loader(name, version):
        loaders.add(threading.current_thread())
        return together.wait(DEADLINE)

    lifecycle = open_lifecycle(loader, load_threads=3)
    for loaded in [lifecycle.load(f"m{number}") for number in range(12)]:
        loaded.result(DEADLINE)
    assert len(loaders) == 3
    assert threading.current_thread() not in loaders


def test_pool_needs_a_thread():
    with pytest.raises(ValueError, match="load_threads"):
        sc.Lifecycle(print, load_threads=0)


def test_operations_on_one_model_take_effect_in_order(lifecycle, probe, ready):
    pause = probe.pause_at("load m/3")
    futures = [
        lifecycle.load("m", [3]),
        lifecycle.unload("m"),
        lifecycle.load("m", [2]),
        lifecycle.load("m", [1]),
    ]
    pause.wait_until_reached()
    lifecycle.load("bystander").result(DEADLINE)
    assert not any(future.done() for future in futures)
    pause.resume()
    for future in futures:
        future.result(DEADLINE)
    assert probe.seen("load m") == ["load m/3", "load m/2", "load m/1"]
    assert ready(lifecycle) == [1]


def test_one_models_queue_does_not_take_up_the_pool(open_lifecycle, probe):
    lifecycle = open_lifecycle(load_threads=2)
    pause = probe.pause_at("load m/1")
    queued = [lifecycle.load("m") for _ in range(5)]
    pause.wait_until_reached()
    lifecycle.load("other").result(DEADLINE)
    assert not any(load.done() for load in queued)


@pytest.mark.parametrize("bad", [2, 3, 4])
def test_one_bad_version_fails_the_whole_load(lifecycle, probe, ready, load_error, bad):
    lifecycle.load("m", [1]).result(DEADLINE)
    probe.fail(f"load m/{bad}")
    assert "out of luck" in load_error(lifecycle, versions=[2, 3, 4])
    assert ready(lifecycle) == list(lifecycle.live_states()["m"]) == [1]
    for version in {2, 3, 4} - {bad}:
        assert probe.count(f"close m/{version}") == probe.count(f"load m/{version}")
    assert probe.count("close m/1") == 0


def test_no_new_version_serves_until_all_are_ready(lifecycle, probe, ready):
    lifecycle.load("m", [1]).result(DEADLINE)
    pauses = [probe.pause_at("load m/2"), probe.pause_at("load m/3")]
    loaded = lifecycle.load("m", [2, 3])
    for pause in pauses:
        pause.wait_until_reached()
        assert ready(lifecycle) == [1]
        with lifecycle.acquire("m") as held:
            assert held.version == 1
        with pytest.raises(sc.ModelUnavailable):
            lifecycle.acquire("m", 2)
        pause.resume()
    loaded.result(DEADLINE)
    assert ready(lifecycle) == [2, 3]


def test_version_reads_ready_and_serves_while_it_is_reloaded(lifecycle, probe):
    lifecycle.load("m").result(DEADLINE)
    pause = probe.pause_at("load m/1")
    reloaded = lifecycle.load("m")
    pause.wait_until_reached()
    assert lifecycle.state("m", 1) is sc.ModelState.READY
    with lifecycle.acquire("m") as held:
        old = held.model
    pause.resume()
    reloaded.result(DEADLINE)
    with lifecycle.acquire("m") as held:
        assert (old.closes, held.model.closes) == (1, 0)


def test_failed_reload_leaves_the_version_serving(lifecycle, probe, ready, load_error):
    lifecycle.load("m").result(DEADLINE)
    probe.fail("load m/1")
    load_error(lifecycle)
    assert ready(lifecycle) == [1]
    with lifecycle.acquire("m") as held:
        assert held.model.closes == 0


def test_adding_or_dropping_a_version_does_not_reload_the_others(lifecycle, probe):
    for versions in [1], [1, 2], [2]:
        lifecycle.load("m", versions).result(DEADLINE)
    assert probe.events == ["load m/1", "load m/2", "close m/1"]


def test_repeated_version_loads_once(lifecycle, probe):
    lifecycle.load("m", [2, "2", 2]).result(DEADLINE)
    assert probe.events == ["load m/2"]


def test_loader_that_exits_fails_only_its_load(open_lifecycle, probe, load_error):
    def leave():
        raise SystemExit("giving up")

    lifecycle = open_lifecycle(load_threads=1)
    probe.on("load m/1", leave)
    assert "giving up" in load_error(lifecycle)
    lifecycle.load("m").result(DEADLINE)


def test_loader_may_use_another_model(lifecycle, probe):
    def use_base():
        with lifecycle.acquire("base") as base:
            probe(base("a call"))

    lifecycle.load("base").result(DEADLINE)
    probe.on("load m/1", use_base)
    lifecycle.load("m").result(DEADLINE)
    assert "base/1 got a call" in probe.events


def test_cancelling_a_queued_load_does_not_block_later_ones(lifecycle, probe, ready):
    pause = probe.pause_at("load m/1")
    lifecycle.load("m", [1])
    pause.wait_until_reached()
    assert lifecycle.load("m", [2]).cancel()
    pause.resume()
    lifecycle.load("m", [3]).result(DEADLINE)
    assert ready(lifecycle) == [3]
    assert probe.count("load m/2") == 0


WAITS = {
    "result": (4, lambda lifecycle: lifecycle.unload("m").result(DEADLINE)),
    "exception": (4, lambda lifecycle: lifecycle.load("m").exception(DEADLINE)),
    "close": (4, lambda lifecycle: lifecycle.close()),
    "only-thread": (1, lambda lifecycle: lifecycle.load("other").result(DEADLINE)),
}


def outcome_in_callback(lifecycle, probe, action):
    outcome, pause = Future(), probe.pause_at("load m/1")

    def callback(loaded):
        try:
            loaded.result()
            outcome.set_result(action(lifecycle))
        except Exception as error:
            outcome.set_result(error)

    lifecycle.load("m").add_done_callback(callback)
    pause.resume()
    return outcome.result(2 * DEADLINE)


@pytest.mark.parametrize(("load_threads", "wait"), WAITS.values(), ids=WAITS)
def test_callback_that_would_wait_for_its_own_thread_raises(
    open_lifecycle, probe, load_threads, wait
):
    error = outcome_in_callback(open_lifecycle(load_threads=load_threads), probe, wait)
    assert isinstance(error, RuntimeError)
    assert "done-callback" in str(error)


def test_callback_may_wait_for_another_model(lifecycle, probe):
    assert (
        outcome_in_callback(
            lifecycle, probe, lambda lifecycle: lifecycle.load("other").result(DEADLINE)
        )
        is None
    )


def test_loader_that_waits_for_its_own_model_fails(lifecycle, probe, load_error):
    probe.on("load m/1", lambda: lifecycle.unload("m").result(DEADLINE))
    assert "in a loader" in load_error(lifecycle)

"""Loads: in parallel across models, in order within one, and all or nothing."""

import threading
from concurrent.futures import Future

import pytest
from waiting import DEADLINE

import servecore as sc


def test_load_defaults_to_version_one_then_to_what_is_served(life, ready):
    life.load("m").result(DEADLINE)
    assert ready(life) == [1]
    life.load("m", versions=[3, 5])
    life.load("m").result(DEADLINE)
    assert ready(life) == [3, 5]


def test_models_load_in_parallel_on_a_fixed_pool(open_lifecycle):
    together, loaders = threading.Barrier(3), set()

    def loader(name, version):
        loaders.add(threading.current_thread())
        return together.wait(DEADLINE)

    life = open_lifecycle(loader, load_threads=3)
    for loaded in [life.load(f"m{number}") for number in range(12)]:
        loaded.result(DEADLINE)
    assert len(loaders) == 3
    assert threading.current_thread() not in loaders


def test_pool_needs_a_thread():
    with pytest.raises(ValueError, match="load_threads"):
        sc.Lifecycle(print, load_threads=0)


def test_operations_on_one_model_take_effect_in_order(life, probe, ready):
    gate = probe.hold("load m/3")
    futures = [life.load("m", [3]), life.unload("m"), life.load("m", [2]), life.load("m", [1])]
    gate.wait_until_reached()
    life.load("bystander").result(DEADLINE)
    assert not any(future.done() for future in futures)
    gate.open()
    for future in futures:
        future.result(DEADLINE)
    assert probe.seen("load m") == ["load m/3", "load m/2", "load m/1"]
    assert ready(life) == [1]


def test_one_models_queue_does_not_take_up_the_pool(open_lifecycle, probe):
    life = open_lifecycle(load_threads=2)
    gate = probe.hold("load m/1")
    for _ in range(5):
        life.load("m")
    gate.wait_until_reached()
    life.load("other").result(DEADLINE)


@pytest.mark.parametrize("bad", [2, 3, 4])
def test_one_bad_version_fails_the_whole_load(life, probe, ready, load_error, bad):
    life.load("m", [1]).result(DEADLINE)
    probe.fail(f"load m/{bad}")
    assert "out of luck" in load_error(life, versions=[2, 3, 4])
    assert ready(life) == list(life.live_states()["m"]) == [1]
    for version in {2, 3, 4} - {bad}:
        assert probe.count(f"close m/{version}") == probe.count(f"load m/{version}")
    assert probe.count("close m/1") == 0


def test_no_new_version_serves_until_all_are_ready(life, probe, ready):
    life.load("m", [1]).result(DEADLINE)
    gates = [probe.hold("load m/2"), probe.hold("load m/3")]
    loaded = life.load("m", [2, 3])
    for gate in gates:
        gate.wait_until_reached()
        assert ready(life) == [1]
        with life.acquire("m") as held:
            assert held.version == 1
        with pytest.raises(sc.ModelUnavailable):
            life.acquire("m", 2)
        gate.open()
    loaded.result(DEADLINE)
    assert ready(life) == [2, 3]


def test_version_reads_ready_and_serves_while_it_is_reloaded(life, probe):
    life.load("m").result(DEADLINE)
    gate = probe.hold("load m/1")
    reloaded = life.load("m")
    gate.wait_until_reached()
    assert life.state("m", 1) is sc.ModelState.READY
    with life.acquire("m") as held:
        old = held.model
    gate.open()
    reloaded.result(DEADLINE)
    with life.acquire("m") as held:
        assert (old.closes, held.model.closes) == (1, 0)


def test_failed_reload_leaves_the_version_serving(life, probe, ready, load_error):
    life.load("m").result(DEADLINE)
    probe.fail("load m/1")
    load_error(life)
    assert ready(life) == [1]
    with life.acquire("m") as held:
        assert held.model.closes == 0


def test_adding_or_dropping_a_version_does_not_reload_the_others(life, probe):
    for versions in [1], [1, 2], [2]:
        life.load("m", versions).result(DEADLINE)
    assert probe.events == ["load m/1", "load m/2", "close m/1"]


def test_repeated_version_loads_once(life, probe):
    life.load("m", [2, "2", 2]).result(DEADLINE)
    assert probe.events == ["load m/2"]


def test_loader_that_exits_fails_only_its_load(open_lifecycle, probe, load_error):
    def leave():
        raise SystemExit("giving up")

    life = open_lifecycle(load_threads=1)
    probe.on("load m/1", leave)
    assert "giving up" in load_error(life)
    life.load("m").result(DEADLINE)


def test_loader_may_use_another_model(life, probe):
    def use_base():
        with life.acquire("base") as base:
            probe(base("a call"))

    life.load("base").result(DEADLINE)
    probe.on("load m/1", use_base)
    life.load("m").result(DEADLINE)
    assert "base/1 got a call" in probe.events


def test_cancelling_a_queued_load_does_not_block_later_ones(life, probe, ready):
    gate = probe.hold("load m/1")
    life.load("m", [1])
    gate.wait_until_reached()
    cancelled = life.load("m", [2]).cancel()
    gate.open()
    life.load("m", [3]).result(DEADLINE)
    assert ready(life) == [3]
    assert probe.count("load m/2") == (0 if cancelled else 1)


WAITS = {
    "result": (4, lambda life: life.unload("m").result(DEADLINE)),
    "exception": (4, lambda life: life.load("m").exception(DEADLINE)),
    "close": (4, lambda life: life.close()),
    "only-thread": (1, lambda life: life.load("other").result(DEADLINE)),
}


def outcome_in_callback(life, probe, action):
    outcome, gate = Future(), probe.hold("load m/1")

    def callback(loaded):
        try:
            loaded.result()
            outcome.set_result(action(life))
        except Exception as error:
            outcome.set_result(error)

    life.load("m").add_done_callback(callback)
    gate.open()
    return outcome.result(2 * DEADLINE)


@pytest.mark.parametrize(("load_threads", "wait"), WAITS.values(), ids=WAITS)
def test_callback_that_would_wait_for_its_own_thread_raises(
    open_lifecycle, probe, load_threads, wait
):
    error = outcome_in_callback(open_lifecycle(load_threads=load_threads), probe, wait)
    assert isinstance(error, RuntimeError)
    assert "done-callback" in str(error)


def test_callback_may_wait_for_another_model(life, probe):
    assert (
        outcome_in_callback(life, probe, lambda life: life.load("other").result(DEADLINE)) is None
    )


def test_loader_that_waits_for_its_own_model_fails(life, probe, load_error):
    probe.on("load m/1", lambda: life.unload("m").result(DEADLINE))
    assert "in a loader" in load_error(life)

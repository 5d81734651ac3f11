"""What a Lifecycle reports, and which version a request gets."""

import pytest
from waiting import DEADLINE, eventually

import servecore as sc


def summary(states):
    return {
        name: {version: record.state.name for version, record in versions.items()}
        for name, versions in states.items()
    }


def test_version_passes_through_each_state(lifecycle, probe):
    assert lifecycle.state("m", 1) is sc.ModelState.UNKNOWN
    pause = probe.pause_at("load m/1")
    loaded = lifecycle.load("m")
    pause.wait_until_reached()
    assert lifecycle.state("m", 1) is sc.ModelState.LOADING
    pause.resume()
    loaded.result(DEADLINE)
    assert lifecycle.state("m", 1) is sc.ModelState.READY
    with lifecycle.acquire("m"):
        unloaded = lifecycle.unload("m")
        eventually(lambda: lifecycle.state("m", 1) is sc.ModelState.UNLOADING)
    unloaded.result(DEADLINE)
    assert lifecycle.state("m", 1) is sc.ModelState.UNAVAILABLE
    assert "unloaded" in lifecycle.states("m")[1].reason


def test_failure_is_the_reason_until_a_load_succeeds(lifecycle, probe, load_error):
    probe.fail("load m/1", "no such weights")
    assert "no such weights" in load_error(lifecycle)
    failed = lifecycle.states("m")[1]
    assert failed.state is lifecycle.state("m") is sc.ModelState.UNAVAILABLE
    assert "no such weights" in failed.reason
    with pytest.raises(sc.ModelUnavailable, match="no such weights"):
        lifecycle.acquire("m")
    lifecycle.load("m").result(DEADLINE)
    assert not lifecycle.states("m")[1].reason
    assert failed.state is sc.ModelState.UNAVAILABLE


def test_queries_distinguish_live_ready_and_unloaded_versions(lifecycle, probe):
    lifecycle.load("serving", [1]).result(DEADLINE)
    lifecycle.load("serving", [2]).result(DEADLINE)
    lifecycle.load("gone")
    lifecycle.unload("gone").result(DEADLINE)
    pause = probe.pause_at("load slow/1")
    lifecycle.load("slow")
    pause.wait_until_reached()
    assert summary(lifecycle.states()) == {
        "serving": {1: "UNAVAILABLE", 2: "READY"},
        "gone": {1: "UNAVAILABLE"},
        "slow": {1: "LOADING"},
    }
    assert summary(lifecycle.live_states()) == {"serving": {2: "READY"}, "slow": {1: "LOADING"}}
    assert summary(lifecycle.live_states(strict=True)) == {"serving": {2: "READY"}}
    assert lifecycle.states("never") == {}


def test_draining_model_is_live_but_not_strictly(lifecycle):
    lifecycle.load("m").result(DEADLINE)
    with lifecycle.acquire("m"):
        lifecycle.unload("m")
        eventually(lambda: summary(lifecycle.live_states()) == {"m": {1: "UNLOADING"}})
        assert lifecycle.live_states(strict=True) == {}


def test_reports_cannot_change_the_lifecycle(lifecycle):
    lifecycle.load("m").result(DEADLINE)
    lifecycle.states()["m"].clear()
    lifecycle.states("m").clear()
    with pytest.raises(AttributeError):
        lifecycle.states("m")[1].reason = "edited"
    assert summary(lifecycle.states()) == {"m": {1: "READY"}}


def test_inflight_counts_holders_and_leaves_out_zeros(lifecycle):
    lifecycle.load("m", [1, 2, 3]).result(DEADLINE)
    with lifecycle.acquire("m", 1), lifecycle.acquire("m"), lifecycle.acquire("m", 3):
        assert lifecycle.inflight() == {("m", 1): 1, ("m", 3): 2}
    assert lifecycle.inflight() == {}


def test_inflight_adds_up_the_old_and_new_instances_of_a_version(lifecycle):
    lifecycle.load("m").result(DEADLINE)
    with lifecycle.acquire("m"):
        lifecycle.load("m").result(DEADLINE)
        with lifecycle.acquire("m"):
            assert lifecycle.inflight() == {("m", 1): 2}


@pytest.mark.parametrize("latest", [None, -1])
def test_no_version_means_the_latest_ready_one(lifecycle, probe, latest):
    lifecycle.load("m", [10, 9]).result(DEADLINE)
    pause = probe.pause_at("load m/11")
    lifecycle.load("m", [9, 10, 11])
    pause.wait_until_reached()
    assert lifecycle.state("m", latest) is sc.ModelState.READY
    with lifecycle.acquire("m", latest) as held:
        assert held.version == 10


def test_digit_strings_are_versions(lifecycle):
    lifecycle.load("m", ["7", 8]).result(DEADLINE)
    assert lifecycle.state("m", "8") is sc.ModelState.READY
    with lifecycle.acquire("m", "7") as held:
        assert held.version == 7


@pytest.mark.parametrize("version", ["seven", "", 1.5, -2, True])
def test_other_things_are_not_versions(lifecycle, version):
    lifecycle.load("m").result(DEADLINE)
    with pytest.raises(sc.InvalidRequest, match="version"):
        lifecycle.acquire("m", version)
    with pytest.raises(sc.InvalidRequest, match="version"):
        lifecycle.load("m", [version])


@pytest.mark.parametrize(("name", "version", "named"), [("other", None, "other"), ("m", 55, "55")])
def test_what_was_never_seen_is_not_found(lifecycle, name, version, named):
    lifecycle.load("m").result(DEADLINE)
    with pytest.raises(sc.ModelNotFound, match=named):
        lifecycle.acquire(name, version)
    assert summary(lifecycle.states()) == {"m": {1: "READY"}}


def test_replaced_version_is_unavailable(lifecycle):
    lifecycle.load("m", [1])
    lifecycle.load("m", [2]).result(DEADLINE)
    with pytest.raises(sc.ModelUnavailable):
        lifecycle.acquire("m", 1)


def test_handle_forwards_to_the_loaded_object(lifecycle):
    lifecycle.load("m", [4]).result(DEADLINE)
    with lifecycle.acquire("m") as held:
        assert (held.name, held.version) == ("m", 4)
        assert held.label == held.model.label == "m/4"
        assert held("this") == "m/4 got this"


def test_second_release_does_not_release_another_handle(lifecycle):
    lifecycle.load("m").result(DEADLINE)
    with lifecycle.acquire("m"):
        with lifecycle.acquire("m") as held:
            held.release()
            held.release()
        assert lifecycle.inflight() == {("m", 1): 1}

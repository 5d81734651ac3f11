"""What a Lifecycle reports, and which version a request gets."""

import pytest
from waiting import DEADLINE

import servecore as sc


def summary(states):
    return {
        name: {version: record.state.name for version, record in versions.items()}
        for name, versions in states.items()
    }


def test_version_passes_through_each_state(life, probe, eventually):
    assert life.state("m", 1) is sc.ModelState.UNKNOWN
    gate = probe.hold("load m/1")
    loaded = life.load("m")
    gate.wait_until_reached()
    assert life.state("m", 1) is sc.ModelState.LOADING
    gate.open()
    loaded.result(DEADLINE)
    assert life.state("m", 1) is sc.ModelState.READY
    with life.acquire("m"):
        unloaded = life.unload("m")
        eventually(lambda: life.state("m", 1) is sc.ModelState.UNLOADING)
    unloaded.result(DEADLINE)
    assert life.state("m", 1) is sc.ModelState.UNAVAILABLE
    assert "unloaded" in life.states("m")[1].reason


def test_failure_is_the_reason_until_a_load_succeeds(life, probe, load_error):
    probe.fail("load m/1", "no such weights")
    assert "no such weights" in load_error(life)
    failed = life.states("m")[1]
    assert failed.state is life.state("m") is sc.ModelState.UNAVAILABLE
    assert "no such weights" in failed.reason
    with pytest.raises(sc.ModelUnavailable, match="no such weights"):
        life.acquire("m")
    life.load("m").result(DEADLINE)
    assert not life.states("m")[1].reason
    assert failed.state is sc.ModelState.UNAVAILABLE


def test_queries_tell_live_from_ready_from_gone(life, probe):
    life.load("serving", [1]).result(DEADLINE)
    life.load("serving", [2]).result(DEADLINE)
    life.load("gone")
    life.unload("gone").result(DEADLINE)
    gate = probe.hold("load slow/1")
    life.load("slow")
    gate.wait_until_reached()
    assert summary(life.states()) == {
        "serving": {1: "UNAVAILABLE", 2: "READY"},
        "gone": {1: "UNAVAILABLE"},
        "slow": {1: "LOADING"},
    }
    assert summary(life.live_states()) == {"serving": {2: "READY"}, "slow": {1: "LOADING"}}
    assert summary(life.live_states(strict=True)) == {"serving": {2: "READY"}}
    assert life.states("never") == {}


def test_draining_model_is_live_but_not_strictly(life, eventually):
    life.load("m").result(DEADLINE)
    with life.acquire("m"):
        life.unload("m")
        eventually(lambda: summary(life.live_states()) == {"m": {1: "UNLOADING"}})
        assert life.live_states(strict=True) == {}


def test_reports_cannot_change_the_lifecycle(life):
    life.load("m").result(DEADLINE)
    life.states()["m"].clear()
    life.states("m").clear()
    with pytest.raises(AttributeError):
        life.states("m")[1].reason = "edited"
    assert summary(life.states()) == {"m": {1: "READY"}}


def test_inflight_counts_holders_and_leaves_out_zeros(life):
    life.load("m", [1, 2, 3]).result(DEADLINE)
    with life.acquire("m", 1), life.acquire("m"), life.acquire("m", 3):
        assert life.inflight() == {("m", 1): 1, ("m", 3): 2}
    assert life.inflight() == {}


def test_inflight_adds_up_the_old_and_new_instances_of_a_version(life):
    life.load("m").result(DEADLINE)
    with life.acquire("m"):
        life.load("m").result(DEADLINE)
        with life.acquire("m"):
            assert life.inflight() == {("m", 1): 2}


@pytest.mark.parametrize("latest", [None, -1])
def test_no_version_means_the_latest_ready_one(life, probe, latest):
    life.load("m", [10, 9]).result(DEADLINE)
    gate = probe.hold("load m/11")
    life.load("m", [9, 10, 11])
    gate.wait_until_reached()
    assert life.state("m", latest) is sc.ModelState.READY
    with life.acquire("m", latest) as held:
        assert held.version == 10


def test_digit_strings_are_versions(life):
    life.load("m", ["7", 8]).result(DEADLINE)
    assert life.state("m", "8") is sc.ModelState.READY
    with life.acquire("m", "7") as held:
        assert held.version == 7


@pytest.mark.parametrize("version", ["seven", "", 1.5, -2, True])
def test_other_things_are_not_versions(life, version):
    life.load("m").result(DEADLINE)
    with pytest.raises(sc.InvalidRequest, match="version"):
        life.acquire("m", version)
    with pytest.raises(sc.InvalidRequest, match="version"):
        life.load("m", [version])


@pytest.mark.parametrize(("name", "version", "named"), [("other", None, "other"), ("m", 55, "55")])
def test_what_was_never_seen_is_not_found(life, name, version, named):
    life.load("m").result(DEADLINE)
    with pytest.raises(sc.ModelNotFound, match=named):
        life.acquire(name, version)
    assert summary(life.states()) == {"m": {1: "READY"}}


def test_replaced_version_is_unavailable(life):
    life.load("m", [1])
    life.load("m", [2]).result(DEADLINE)
    with pytest.raises(sc.ModelUnavailable):
        life.acquire("m", 1)


def test_handle_stands_in_for_the_loaded_object(life):
    life.load("m", [4]).result(DEADLINE)
    with life.acquire("m") as held:
        assert (held.name, held.version) == ("m", 4)
        assert held.label == held.model.label == "m/4"
        assert held("this") == "m/4 got this"


def test_second_release_does_not_let_go_for_another_holder(life):
    life.load("m").result(DEADLINE)
    with life.acquire("m"):
        with life.acquire("m") as held:
            held.release()
            held.release()
        assert life.inflight() == {("m", 1): 1}

"""Updates that are refused, rounds that fail, and ids that belong to someone else."""

import numpy as np
import pytest
from waiting import eventually

from servecore import fl, rpc

ONES = {"w": np.ones(3, np.float32)}
SERVER, A, B = (rpc.Keys.generate() for _ in range(3))


def refusal(client, weights=ONES):
    with pytest.raises(fl.UpdateRefused) as caught:
        client.send_update(weights, 1)
    return caught.value


def test_a_duplicate_is_refused_and_does_not_fill_the_round(coordinate, connect, open_round):
    coordinator = coordinate(clients=2, min_clients=2)
    a, b = connect(coordinator, "a"), connect(coordinator, "b")
    open_round(coordinator, a, b)
    a.send_update(ONES, 1)
    assert refusal(a, {"w": ONES["w"] * 5}).reason == "duplicate"
    assert coordinator.collect_updates(timeout=0)["a"].weights["w"].tolist() == [1, 1, 1]
    with pytest.raises(fl.RoundFailed, match=r"1 of the 2 .* min_clients is 2\n  b: it missed"):
        coordinator.complete_round()
    assert coordinator.weights["w"].tolist() == [0, 0, 0]
    assert "min_clients" in coordinator.history[0].failure
    assert coordinator.stats() == fl.Stats(accepted=1, duplicate=1)


def test_a_late_update_joins_neither_its_round_nor_the_next(coordinate, connect, open_round):
    coordinator = coordinate(clients=2, deadline=0.05)
    a, b = connect(coordinator, "a"), connect(coordinator, "b")
    open_round(coordinator, a, b)
    assert coordinator.collect_updates() == {}
    assert refusal(a).reason == "late"
    coordinator.set_strategies(["a", "b"])
    coordinator.send_strategies()
    assert "round 1 is over" in str(refusal(b))
    assert coordinator.collect_updates() == {}
    assert coordinator.stats() == fl.Stats(late=2)


@pytest.mark.parametrize("clients", [1, ["a"]])
def test_an_unknown_client_is_refused(coordinate, connect, open_round, clients):
    coordinator = coordinate(clients=clients)
    open_round(coordinator, connect(coordinator, "a"))
    stranger = connect(coordinator, "z")
    assert refusal(stranger).reason == "unknown"
    with pytest.raises(rpc.Refused, match="'z' is not one of the coordinator's 1 clients"):
        stranger.run(lambda weights, config: (weights, 1, {}))
    assert (coordinator.client_ids(), coordinator.stats()) == (["a"], fl.Stats(unknown=1))


def test_a_client_that_was_not_picked_is_refused(coordinate, connect, open_round):
    coordinator = coordinate(clients=2)
    idle = connect(coordinator, "b")
    assert refusal(idle).reason == "unselected"
    idle.report()
    open_round(coordinator, connect(coordinator, "a"))
    assert idle.wait_for_strategy().action is fl.WAIT
    assert refusal(idle).reason == "unselected"
    assert coordinator.stats() == fl.Stats(unselected=2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w": np.array([1, np.nan, 1], np.float32)}, "'w' has NaNs"),
        ({"w": np.array([1, np.inf, 1], np.float32)}, "'w' has infinities"),
        ({"w": np.full(3, 1e300)}, "'w' has infinities"),
        ({"w": np.ones((3, 1), np.float32)}, "'w' has shape (3, 1), and the model's has (3,)"),
        ({"w": np.ones(3, complex)}, "'w' has dtype complex128"),
        ({"steps": np.array(0.5)}, "'steps' has dtype float64"),
        ({"steps": np.array(300)}, "cannot hold its values"),
        ({"w": None}, "'w' is missing"),
        ({"v": np.ones(1)}, "'v' is not in the model"),
    ],
)
def test_a_bad_update_is_told_why_and_left_out(coordinate, connect, open_round, change, message):
    good = ONES | {"steps": np.array(1, np.int8)}
    coordinator = coordinate(good, clients=2)
    a, b = connect(coordinator, "a"), connect(coordinator, "b")
    open_round(coordinator, a, b)
    error = refusal(a, good | change)
    assert error.reason == "invalid"
    assert message in str(error)
    b.send_update({"w": np.full(3, 2.0), "steps": 2}, 1)
    entry = coordinator.complete_round()
    assert entry.participants == ("b",)
    assert message in entry.missing["a"]
    assert coordinator.weights["w"].tobytes() == np.full(3, 2, np.float32).tobytes()
    assert coordinator.stats() == fl.Stats(accepted=1, invalid=1)


def test_a_round_with_no_examples_fails(coordinate, connect, open_round):
    coordinator = coordinate(clients=1)
    open_round(coordinator, client := connect(coordinator, "a"))
    with pytest.raises(ValueError, match="examples must be at least 0"):
        client.send_update(ONES, -1)
    client.send_update(ONES, 0)
    with pytest.raises(fl.RoundFailed, match="no examples") as caught:
        coordinator.complete_round()
    assert coordinator.history == (caught.value.round,)
    assert coordinator.weights["w"].tolist() == [0, 0, 0]


def test_an_id_has_one_live_holder(coordinate, connect):
    coordinator = coordinate(clients=2)
    (first := connect(coordinator, "a")).report(device="first")
    second = connect(coordinator, "a")

    def refused():
        """It retries until its timeout. A stall may use that up before any reply has come."""
        with pytest.raises((rpc.Refused, rpc.Timeout, rpc.PeerLost)) as caught:
            second.report(device="second", timeout=0.2)
        return caught.type is rpc.Refused and str(caught.value)

    assert "'a' is in use by a live client" in eventually(refused)
    assert coordinator.collect_reports(timeout=0)["a"].device == "first"
    first.close()
    second.report(device="second")
    assert coordinator.collect_reports(timeout=0)["a"].device == "second"


def test_listed_keys_bind_ids_from_the_start(coordinate, connect):
    coordinator = coordinate(clients={"a": A.public, "b": B.public}, keys=SERVER)
    impostor = connect(coordinator, "a", keys=B, server_key=SERVER.public)
    with pytest.raises(rpc.Refused, match="'a' is bound to another key"):
        impostor.report()
    assert refusal(impostor).reason == "unknown"
    with pytest.raises(rpc.Refused, match="does not allow this client's key"):
        connect(coordinator, "a", keys=rpc.Keys.generate(), server_key=SERVER.public).report()
    connect(coordinator, "a", keys=A, server_key=SERVER.public).report()
    assert coordinator.client_ids() == ["a"]


def test_an_allowed_key_keeps_its_first_id_across_a_restart(coordinate, connect, tmp_path):
    options = {"keys": SERVER, "allowed": [A.public, B.public], "checkpoints": tmp_path}
    with coordinate(clients=2, **options) as coordinator:
        with connect(coordinator, "a", keys=A, server_key=SERVER.public) as client:
            client.report()
        eventually(lambda: not coordinator.client_ids())
        coordinator.send_strategies()
    coordinator = coordinate(clients=2, **options)
    with pytest.raises(rpc.Refused, match="'a' is bound to another key"):
        connect(coordinator, "a", keys=B, server_key=SERVER.public).report()
    with pytest.raises(rpc.Refused, match="this key is bound to the id 'a'"):
        connect(coordinator, "b", keys=A, server_key=SERVER.public).report()
    assert connect(coordinator, "a", keys=A, server_key=SERVER.public).report() == 1


def test_keys_that_cannot_bind_are_refused_at_once(coordinate):
    with pytest.raises(ValueError, match="need keys="):
        coordinate(clients={"a": A.public})
    with pytest.raises(ValueError, match="'b' must have one public key, of its own"):
        coordinate(clients={"a": A.public, "b": A.public}, keys=SERVER)

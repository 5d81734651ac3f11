"""Real processes that die, freeze, lose their connections and come back."""

import ctypes
import os
import signal

import numpy as np
import pytest
from proxy import Proxy, free_address
from waiting import eventually

from servecore import fl

ROUNDS = 4


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def take_part(address, name, stop_in=None, how=signal.SIGKILL):
    def train(weights, config):
        if config["round"] == stop_in:
            os.kill(os.getpid(), how)
        return {"w": weights["w"] + 1}, 1, {}

    fl.Client(address, client_id=name, transport="tcp").run(train)
    return "finished"


def hold_the_gil(address, seconds):
    def train(weights, config):
        ctypes.PyDLL(None).sleep(seconds)
        return weights, 1, {}

    fl.Client(address, client_id="busy", transport="tcp").run(train)


def test_a_killed_client_does_not_hold_up_a_round_and_can_rejoin(coordinate, children, threads):
    coordinator = coordinate(clients=2, peer_timeout=3)
    survivor = children.start(take_part, coordinator.address, "a")
    children.start(take_part, coordinator.address, "b", stop_in=2)
    threads.start(coordinator.run, 3, finish=False).result()
    children.start(take_part, coordinator.address, "b")
    eventually(lambda: coordinator.client_ids() == ["a", "b"])
    assert coordinator.run(4)["w"][0] == 4
    assert ["".join(entry.participants) for entry in coordinator.history] == ["ab", "a", "a", "ab"]
    assert coordinator.history[1].missing == {"b": "it left"}
    assert survivor.get() == "finished"


def test_a_frozen_client_is_dropped_and_rejoins_when_it_thaws(coordinate, children, threads):
    coordinator = coordinate(clients=2, peer_timeout=1.5)
    children.start(take_part, coordinator.address, "a")
    frozen = children.start(take_part, coordinator.address, "b", stop_in=1, how=signal.SIGSTOP)
    threads.start(coordinator.run, 1, finish=False).result()
    frozen.signal(signal.SIGCONT)
    eventually(lambda: coordinator.stats().late)
    coordinator.run(2)
    assert [entry.participants for entry in coordinator.history] == [("a",), ("a", "b")]
    assert frozen.get() == "finished"


def test_a_client_whose_id_was_used_while_it_was_frozen_rejoins(
    coordinate, children, connect, threads
):
    coordinator = coordinate(clients=1, peer_timeout=1.5)
    frozen = children.start(take_part, coordinator.address, "a")
    coordinator.collect_reports()
    frozen.signal(signal.SIGSTOP)
    eventually(lambda: not coordinator.client_ids())
    with connect(coordinator, "a") as stand_in:
        stand_in.report()
    eventually(lambda: not coordinator.client_ids())
    frozen.signal(signal.SIGCONT)
    assert threads.start(coordinator.run, 1).result()["w"][0] == 1
    assert frozen.get() == "finished"


def test_a_client_that_is_busy_for_longer_than_a_heartbeat_is_kept(coordinate, children):
    coordinator = coordinate(clients=1, peer_timeout=1.5)
    children.start(hold_the_gil, coordinator.address, 3)
    coordinator.run(1)
    assert coordinator.history[0].participants == ("busy",)


def test_cut_connections_neither_lose_nor_repeat_an_update(coordinate, children, stack):
    coordinator = coordinate({"w": np.zeros(50_000, np.float32)}, clients=1)
    proxy = stack.enter_context(Proxy(coordinator.address, lambda is_reply: 500_000))
    children.start(take_part, proxy.address, "a")
    assert set(coordinator.run(8)["w"]) == {8}
    assert proxy.cuts >= 3
    assert coordinator.stats() == fl.Stats(accepted=8)


def learn(address, name):
    """Training has a state of its own, so a round that is trained twice changes the result."""
    rng = np.random.default_rng(ord(name))

    def train(weights, config):
        noise = rng.normal(size=4).astype(np.float32)
        return {"w": weights["w"] * 0.9 + noise}, int(rng.integers(1, 99)), {"loss": rng.random()}

    fl.Client(address, client_id=name).run(train)
    return "finished"


def lead(address, folder, seed, death=None):
    """Selects on reported metrics, so reports that come from the undone round change it too."""

    def select(round, reports):
        if death == ("selecting", round):
            die()
        return fl.ByCapacity(2, by=lambda report: report.metrics.get("loss", 0.5))(round, reports)

    def aggregate(weights, updates):
        if death == ("aggregating", coordinator.round - 1):
            die()
        return fl.fedavg(weights, updates)

    def progress(entry):
        if death == ("checkpointed", entry.number):
            die()

    weights = {"w": np.random.default_rng(seed).normal(size=4).astype(np.float32)}
    options = {"selector": select, "aggregate": aggregate, "checkpoints": folder / "checkpoints"}
    with fl.Coordinator(address, weights, clients=3, deadline=90, **options) as coordinator:
        final = coordinator.run(ROUNDS, progress=progress, publish=fl.Publish(folder, "m"))
    history = [(e.number, e.participants, e.metrics, e.version) for e in coordinator.history]
    return final["w"].tobytes(), history


def test_a_coordinator_that_is_killed_again_and_again_reaches_the_same_result(children, tmp_path):
    def job(folder, deaths):
        address = free_address()
        clients = [children.start(learn, address, name) for name in "abc"]
        for seed, death in enumerate(deaths):  # only the first seed may count
            with pytest.raises(pytest.fail.Exception, match="died"):
                children.start(lead, address, folder, seed, death).get()
        result = children.start(lead, address, folder, len(deaths)).get()
        assert [client.get() for client in clients] == ["finished"] * 3
        return result

    deaths = [
        ("aggregating", 1),
        ("selecting", 2),
        ("aggregating", 2),
        ("aggregating", 2),
        ("checkpointed", 2),
        ("aggregating", 3),
        ("checkpointed", ROUNDS),
    ]
    assert job(tmp_path / "killed", deaths) == job(tmp_path / "undisturbed", [])


def open_a_round_and_hang(address, folder):
    coordinator = fl.Coordinator(address, {"w": np.zeros(3)}, clients=1, checkpoints=folder)
    coordinator.set_strategies(coordinator.collect_reports().keys())
    yield coordinator.send_strategies()


def test_a_restart_finds_a_client_that_is_still_training(children, coordinate, connect, tmp_path):
    address = free_address()
    first = children.start(open_a_round_and_hang, address, tmp_path)
    client = connect(address, "a")
    client.report()
    assert client.wait_for_strategy().round == first.get() == 1
    with pytest.raises(ValueError, match="another coordinator is using"):
        coordinate({"w": np.zeros(3)}, clients=1, checkpoints=tmp_path)
    first.kill()

    second = coordinate({"w": np.zeros(3)}, address=address, clients=1, checkpoints=tmp_path)
    eventually(lambda: second.client_ids() == ["a"])
    with pytest.raises(fl.UpdateRefused, match="late: round 1 is being repeated"):
        client.send_update({"w": np.ones(3)}, 1)
    assert client.report() == 1

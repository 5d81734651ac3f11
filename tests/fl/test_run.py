"""`run` at both ends, with clients on threads."""

import threading

import numpy as np
import pytest
from safetensors.numpy import load_file
from waiting import DEADLINE, LONG_DEADLINE

import servecore as sc
from servecore import fl, rpc

MODEL = b"""
from pathlib import Path

import triton_python_backend_utils as pb_utils
from safetensors.numpy import load_file


class TritonPythonModel:
    def initialize(self, args):
        self.w = load_file(Path(__file__).with_name("model.safetensors"))["w"]

    def execute(self, requests):
        xs = [pb_utils.get_input_tensor_by_name(r, "x").as_numpy() for r in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * self.w)]) for x in xs]
"""
CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_FP32 dims: 3 }
output { name: "y" data_type: TYPE_FP32 dims: 3 }
"""


def adding(step, examples=1):
    return lambda weights, config: ({"w": weights["w"] + step}, examples, {"loss": step})


@pytest.fixture
def join(connect, threads):
    def join(coordinator, name, train, **options):
        return threads.start(connect(coordinator, name).run, train, **options)

    return join


def test_run_averages_shows_progress_and_keeps_a_history(coordinate, join, capsys):
    coordinator = coordinate(clients=2)
    clients = join(coordinator, "a", adding(4, 1)), join(coordinator, "b", adding(8, 3))
    assert coordinator.run(rounds=2)["w"].tolist() == [14, 14, 14]
    assert [client.result() for client in clients] == [None, None]
    first, second = coordinator.history
    assert (first.number, second.number, second.participants) == (1, 2, ("a", "b"))
    assert (second.examples, second.metrics, second.failure) == (4, {"loss": 7}, None)
    assert second.client_metrics == {"a": {"loss": 4}, "b": {"loss": 8}}
    assert "[2/2] round 2: 2 of 2 clients, 4 examples, loss 7, " in capsys.readouterr().err


def test_run_can_go_on_and_report_to_a_function(coordinate, join, capsys):
    coordinator, seen = coordinate(clients=1), []
    join(coordinator, "a", adding(1))
    coordinator.run(rounds=1, progress=False, finish=False)
    assert coordinator.run(rounds=3, progress=seen.append)["w"][0] == 3
    assert [entry.number for entry in seen] == [2, 3]
    assert capsys.readouterr().err == ""


def test_a_selector_sees_reports_and_gives_configs(coordinate, join):
    seen, configs = [], []

    def select(round, reports):
        seen.append(reports["a"])
        return {"a": fl.Strategy(fl.JOIN, config={"epochs": round})}

    def train(weights, config):
        configs.append(config)
        return weights, 9, {"auc": 0.5}

    coordinator = coordinate(clients=2, selector=select, config={"lr": 0.1})
    join(coordinator, "a", train, report=lambda: {"compute": len(configs)})
    idle = join(coordinator, "b", train)
    coordinator.run(rounds=2)
    assert configs == [{"round": n, "lr": 0.1, "epochs": n} for n in (1, 2)]
    assert seen == [
        fl.Report(client_id="a", round=1, compute=0),
        fl.Report(client_id="a", round=2, compute=1, examples=9, metrics={"auc": 0.5}),
    ]
    assert idle.result() is None


def test_a_selector_can_finish_one_client_or_the_job(coordinate, join):
    plan = {1: {"a": fl.JOIN, "b": fl.FINISH}, 2: ["a"], 3: {"a": fl.FINISH}}
    seen = []

    def select(round, reports):
        seen.append(list(reports))
        return plan[round]

    coordinator = coordinate(clients=2, selector=select)
    clients = [join(coordinator, name, adding(1)) for name in "ab"]
    assert coordinator.run(rounds=100)["w"][0] == 2
    assert seen == [["a", "b"], ["a"], ["a"]]
    assert [client.result() for client in clients] == [None, None]


def test_aggregation_can_be_replaced(coordinate, join):
    def median(weights, updates):
        assert [update.client_id for update in updates] == ["a", "b", "c"]
        return {"w": np.median([update.weights["w"] for update in updates], axis=0)}

    coordinator = coordinate(clients=3, aggregate=median)
    for name, step in {"c": 1000, "a": 1, "b": 2}.items():
        join(coordinator, name, adding(step))
    assert coordinator.run(rounds=2)["w"][0] == 4


def test_a_faulty_aggregate_leaves_the_model_as_it_was(coordinate, join):
    def spoil(weights, updates):
        weights["w"][0] = np.nan
        return weights

    coordinator = coordinate(clients=1, aggregate=spoil)
    join(coordinator, "a", adding(1))
    with pytest.raises(fl.RoundFailed, match="aggregate returned, 'w' has NaNs"):
        coordinator.run(rounds=1)
    assert coordinator.weights["w"].tolist() == [0, 0, 0]


def test_failed_rounds_are_tolerated_only_as_far_as_asked(coordinate, join, caplog, capsys):
    def train(weights, config):
        return {"w": weights["w"] + (1 if config["round"] in (2, 4) else np.nan)}, 1, None

    coordinator = coordinate(clients=1)
    join(coordinator, "a", train)
    with pytest.raises(fl.RoundFailed, match="round 6 failed"):
        coordinator.run(rounds=3, max_failures=1)
    assert [entry.number for entry in coordinator.history if entry.failure] == [1, 3, 5, 6]
    assert coordinator.weights["w"][0] == 2
    assert "the update of 'a' for round 1 is invalid: 'w' has NaNs" in caplog.text
    assert "FAILED" in capsys.readouterr().err


def test_a_client_whose_training_raises_leaves_the_round(coordinate, join):
    coordinator = coordinate(clients=3)
    join(coordinator, "a", adding(1))
    failed = join(coordinator, "b", lambda weights, config: 1 / 0)
    confused = join(coordinator, "c", lambda weights, config: weights)
    coordinator.run(rounds=1)
    assert coordinator.history[0].missing == {"b": "it left", "c": "it left"}
    assert isinstance(failed.exception(), ZeroDivisionError)
    assert "train must return (weights, examples, metrics)" in str(confused.exception())


def test_a_straggler_hears_finish_after_the_coordinator_has_gone(coordinate, connect, threads):
    started, release = threading.Event(), threading.Event()

    def train(weights, config):
        started.set()
        assert release.wait(DEADLINE)
        return weights, 1, {}

    with coordinate(clients=1) as coordinator:
        straggler = threads.start(connect(coordinator, "a", timeout=LONG_DEADLINE).run, train)
        coordinator.set_strategies(coordinator.collect_reports().keys())
        coordinator.send_strategies()
        assert started.wait(DEADLINE)
    release.set()
    assert straggler.result() is None


def test_a_client_gives_up_on_a_coordinator_that_stays_away(coordinate, connect):
    coordinator = coordinate(clients=1)
    client = connect(coordinator, "a", timeout=0.2)
    coordinator.close(finish=False)
    with pytest.raises(rpc.PeerLost, match=coordinator.address):
        client.run(adding(1))


def test_each_round_is_published_as_a_version_that_serves(coordinate, join, tmp_path):
    coordinator = coordinate(clients=1)
    join(coordinator, "a", adding(1))
    publish = fl.Publish(tmp_path, "m", files={"model.py": MODEL}, config=CONFIG, keep=2)
    coordinator.run(rounds=3, publish=publish)
    assert [entry.version for entry in coordinator.history] == [1, 2, 3]
    assert sorted(path.name for path in (tmp_path / "m").iterdir()) == ["2", "3", "config.pbtxt"]
    with sc.Repository(tmp_path) as repository:
        answer = repository.infer("m", {"x": np.ones(3, np.float32)})
    assert (answer.version, answer["y"].tolist()) == (3, [3, 3, 3])


def test_a_nested_tree_is_published_by_its_paths(coordinate, join, tmp_path):
    coordinator = coordinate({"layers": [{"w": np.ones(2)}], "name": "x", "step": 3}, clients=1)
    join(coordinator, "a", lambda weights, config: (weights, 1, {}))
    with pytest.raises(TypeError, match=r"fl\.Publish"):
        coordinator.run(rounds=1, publish=tmp_path)
    coordinator.run(rounds=1, publish=fl.Publish(tmp_path, "m"))
    tensors = load_file(tmp_path / "m" / "1" / "model.safetensors")
    assert {name: t.tolist() for name, t in tensors.items()} == {"layers.0.w": [1, 1], "step": 3}

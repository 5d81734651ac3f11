"""Batches, deadlines, clients that leave and hung models, over HTTP."""

import json

import numpy as np
import pytest
from serving import Server, as_inputs
from waiting import eventually

POLICY = "dynamic_batching {{ default_queue_policy {{ allow_timeout_override: {} }} }}"
BATCHING_MODEL = """
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        return [pb.InferenceResponse(request.inputs()) for request in requests]
"""


@pytest.fixture(scope="module")
def server(new_models):
    models = new_models()
    for name in "left", "late", "identical":
        models.scaling(name, 2)
    models.scaling("overridden", 2, config=POLICY.format("true"))
    models.scaling("fixed", 2, config=POLICY.format("false max_queue_size: 9"))
    models.scaling(
        "ranked", 2, config="dynamic_batching { priority_levels: 2 default_priority_level: 2 }"
    )
    limit = 'parameters { key: "servecore.max_execution_seconds" value { string_value: "0.05" } }'
    models.scaling("hung", 2, config=limit)
    delay = "max_batch_size: 3 dynamic_batching { max_queue_delay_microseconds: 1000000000 }"
    models.write("batched", BATCHING_MODEL, delay)
    with Server(models.root, "--cache-config=local,size=16777216", "--max-queue-size=4") as server:
        yield server


def pending(server, name):
    return server.metrics()["nv_inference_pending_request_count", name, "1"]


def stats(server, name):
    return server.ask(f"/v2/models/{name}/stats").json()["model_stats"][0]


def begin(server, name, body):
    return server.connect().begin(f"/v2/models/{name}/infer", body)


@pytest.fixture
def occupy(server, gate, as_json, x):
    def occupy(name):
        connection = begin(server, name, as_json(x, **gate.parameters))
        gate.wait_until_reached()
        return connection

    return occupy


def test_statistics_count_a_batch_as_triton_does(server):
    client = server.client()
    arrays = np.float32([[1]]), np.float32([[2], [3]])
    other = begin(server, "batched", {"inputs": [tensor(arrays[0])]})
    eventually(lambda: pending(server, "batched") == 1)
    assert client.infer("batched", as_inputs({"x": arrays[1]})).as_numpy("x").tolist() == [[2], [3]]
    assert other.reply().json()["outputs"][0]["data"] == [1]
    found = stats(server, "batched")
    assert (found["inference_count"], found["execution_count"]) == (3, 1)
    assert found["inference_stats"]["compute_infer"]["count"] == 2
    (batch,) = found["batch_stats"]
    assert (batch["batch_size"], batch["compute_infer"]["count"]) == (3, 1)
    assert found["inference_stats"]["compute_infer"]["ns"] == 2 * batch["compute_infer"]["ns"]


def tensor(array):
    return {"name": "x", "datatype": "FP32", "shape": array.shape, "data": array.tolist()}


@pytest.mark.parametrize("padding", [0, 300_000], ids=["small", "large"])
def test_a_request_whose_client_has_gone_does_not_run(server, occupy, gate, as_json, x, padding):
    before, busy = stats(server, "left")["execution_count"], occupy("left")
    leaving = begin(server, "left", json.dumps(as_json(-x)).encode() + b" " * padding)
    eventually(lambda: pending(server, "left") == 1)
    leaving.close()
    eventually(lambda: pending(server, "left") == 0)
    gate.open()
    assert busy.reply().status == server.ask("/v2/models/left/infer", as_json(x)).status == 200
    assert stats(server, "left")["execution_count"] == before + 2
    assert "Traceback" not in server.stderr


@pytest.mark.parametrize("name", ["late", "overridden"])
def test_the_timeout_parameter_refuses_a_request_that_waits(server, occupy, as_json, x, name):
    occupy(name)
    reply = server.ask(f"/v2/models/{name}/infer", as_json(x, timeout=10_000))
    assert (reply.status, "timeout expired" in reply.json()["error"]) == (503, True)


def test_a_queue_policy_may_forbid_the_timeout_parameter(server, occupy, gate, as_json, x):
    occupy("fixed")
    waiting = begin(server, "fixed", as_json(x, timeout=1))
    eventually(lambda: pending(server, "fixed") == 1)
    gate.open()
    assert waiting.reply().status == 200


def test_the_priority_parameter_passes_the_queue(server, occupy, gate, tmp_path, as_json, x):
    occupy("ranked")
    (tmp_path / "closed").touch()
    slow = begin(server, "ranked", as_json(x, gate=str(tmp_path)))
    eventually(lambda: pending(server, "ranked") == 1)
    urgent = begin(server, "ranked", as_json(x, priority=1))
    eventually(lambda: pending(server, "ranked") == 2)
    gate.open()
    assert urgent.reply().status == 200
    (tmp_path / "closed").unlink()
    assert slow.reply().status == 200


def test_identical_requests_past_the_queue_size_are_all_answered(server, occupy, gate, as_json, x):
    occupy("identical")
    connections = [begin(server, "identical", as_json(x)) for _ in range(10)]
    connections.append(begin(server, "identical", as_json(-x)))
    eventually(lambda: pending(server, "identical") == 2)
    gate.open()
    assert [connection.reply().status for connection in connections] == [200] * 11


def test_a_hung_model_fails_the_readiness_probes(server, occupy, gate):
    occupy("hung")
    eventually(lambda: server.ask("/v2/models/hung/ready").status == 400)
    assert (server.ask("/v2/health/ready").status, server.ask("/v2/health/live").status) == (
        400,
        200,
    )
    eventually(lambda: "in execute" in server.stderr)
    gate.open()
    eventually(lambda: server.ask("/v2/health/ready").status == 200)

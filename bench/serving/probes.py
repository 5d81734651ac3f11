"""Probes for faults in a server's response cache. Each returns a phrase that says what happened.

A probe for a wrong answer also sends a request that no cache has seen, and checks the answer. That
shows that the model is right, so any fault is in the cache.
"""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.http import InferInput

from bench.harness.timing import require

CONCURRENT_REQUESTS = 8
RIGHT = "right answer"

CONFIG = """
backend: "python"
input { name: "input" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "sums" data_type: TYPE_FP32 dims: -1 }
output { name: "execution" data_type: TYPE_INT64 dims: 1 }
instance_group { kind: KIND_CPU }
response_cache { enable: true }
"""
MODEL = """
import json, pathlib, time
import numpy as np
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        path = pathlib.Path(args["model_repository"], args["model_version"], "weight")
        self.weight, self.executions = float(path.read_text()), 0

    def execute(self, requests):
        return [self.answer(request) for request in requests]

    def answer(self, request):
        parameters = json.loads(request.parameters())
        time.sleep(parameters.get("milliseconds", 0) / 1000)
        self.executions += 1
        array = pb_utils.get_input_tensor_by_name(request, "input").as_numpy()
        sums = array.sum(axis=1) * self.weight * parameters.get("k", 1)
        execution = np.array([self.executions])
        tensors = [pb_utils.Tensor("sums", sums), pb_utils.Tensor("execution", execution)]
        return pb_utils.InferenceResponse(tensors)
"""

ENSEMBLE = """
platform: "ensemble"
input { name: "input" data_type: TYPE_FP32 dims: [-1, -1] }
output { name: "sums" data_type: TYPE_FP32 dims: -1 }
response_cache { enable: true }
ensemble_scheduling {
  step {
    model_name: "retrained"
    model_version: -1
    input_map { key: "input" value: "input" }
    output_map { key: "sums" value: "sums" }
  }
}
"""

Array = NDArray[np.float32]

_starts = itertools.count(1, 6)


def write_model(folder: Path, config: str, model: str) -> None:
    (folder / "1").mkdir(parents=True)
    (folder / "config.pbtxt").write_text(config)
    (folder / "1" / "model.py").write_text(model)


def write_models(repository: Path) -> None:
    for name in ("steady", "retrained"):
        write_model(repository / name, CONFIG, MODEL)
        (repository / name / "1" / "weight").write_text("1")
    (repository / "ensemble" / "1").mkdir(parents=True)
    (repository / "ensemble" / "config.pbtxt").write_text(ENSEMBLE)


def inputs_of(array: Array) -> list[Any]:
    return [InferInput("input", list(array.shape), "FP32").set_data_from_numpy(array)]


def another_shape(client: Any, repository: Path) -> str:
    array = _unseen()
    first = _sums(client, "steady", array)
    _check_model(client, "steady", _unseen().reshape(3, 2), 1)
    second = _sums(client, "steady", array.reshape(3, 2))
    return _describe(second, array.reshape(3, 2).sum(axis=1), first, "the first shape's answer")


def new_weights(client: Any, repository: Path, asked: str = "retrained") -> str:
    array, answers = _unseen(), []
    for weight in (2, 3):
        (repository / "retrained" / "1" / "weight").write_text(str(weight))
        client.load_model("retrained")
        _check_model(client, asked, _unseen(), weight)
        answers.append(_sums(client, asked, array))
    return _describe(answers[1], array.sum(axis=1) * 3, answers[0], "the old weights' answer")


def another_parameter(client: Any, repository: Path) -> str:
    array = _unseen()
    first = _sums(client, "steady", array, k=2)
    _check_model(client, "steady", _unseen(), 5, k=5)
    second = _sums(client, "steady", array, k=5)
    return _describe(second, array.sum(axis=1) * 5, first, "the answer for k=2")


def concurrent_requests(client: Any, repository: Path) -> str:
    """The model is slow enough that all the requests arrive during its first execution."""
    array, slow = _unseen(), {"milliseconds": 500}
    calls = [
        client.async_infer("steady", inputs_of(array), parameters=slow)
        for _ in range(CONCURRENT_REQUESTS)
    ]
    results = [call.get_result() for call in calls]
    right = (np.array_equal(result.as_numpy("sums"), array.sum(axis=1)) for result in results)
    require(all(right), "concurrent requests get the model's answer")
    count = len({result.as_numpy("execution").item() for result in results})
    return f"{count} execution{'s' * (count > 1)}"


# title: the probe, and its result on a correct server
PROBES: dict[str, tuple[Callable[[Any, Path], str], str]] = {
    "same bytes as (2, 3), then (3, 2)": (another_shape, RIGHT),
    "new weights, same version, reloaded": (new_weights, RIGHT),
    "the same, through an ensemble": (partial(new_weights, asked="ensemble"), RIGHT),
    "parameter k=2, then k=5": (another_parameter, RIGHT),
    f"{CONCURRENT_REQUESTS} identical requests at once": (concurrent_requests, "1 execution"),
}


def _unseen() -> Array:
    start = next(_starts)
    return np.arange(start, start + 6, dtype=np.float32).reshape(2, 3)


def _sums(client: Any, model: str, array: Array, **parameters: int) -> Any:
    return client.infer(model, inputs_of(array), parameters=parameters).as_numpy("sums")


def _check_model(client: Any, model: str, array: Array, factor: int, **parameters: int) -> None:
    answer = _sums(client, model, array, **parameters)
    require(np.array_equal(answer, array.sum(axis=1) * factor), f"{model} is right on a miss")


def _describe(answer: Array, right: Array, earlier: Array, if_stale: str) -> str:
    if np.array_equal(answer, right):
        return RIGHT
    return if_stale if np.array_equal(answer, earlier) else "a wrong answer"

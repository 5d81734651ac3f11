"""The latency of a `repo.infer` hit compared with Triton's, and of requests during a version swap.

Both servers read the same repository. Triton's figure is its own `success` statistic, which covers
hashing, lookup and copying but not HTTP. servecore's figure is the whole call from Python.

For swaps, one caller sends uncached requests back to back to an ONNX model. A request counts as
during a swap if it starts after `load` is called and before the returned future is done. Rounds
with no swap run in between. A single caller has only one request in any stall, which percentiles
can hide, so the slowest request of the median round is reported too.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
from numpy.typing import NDArray

import servecore as sc
from bench.harness.table import KIB, Row, Timing, duration, speed_up
from bench.harness.timing import Round, Snippet, interleave, require
from bench.harness.venvs import PeerUnavailableError
from bench.harness.workloads import Tensors, random_workload
from bench.serving import triton

HIT_LABEL = "repo.infer hit, 1 KiB"
HIT_ROUNDS = 101
TRITON_PASSES = 10
SWAPS = 40
STEADY_SECONDS = 0.1
WIDTH, LAYERS, BATCH = 512, 8, 8  # 8 MiB of weights

DOUBLE_CONFIG = """
backend: "python"
input { name: "input" data_type: TYPE_FP32 dims: -1 }
output { name: "output" data_type: TYPE_FP32 dims: -1 }
instance_group { kind: KIND_CPU }
response_cache { enable: true }
"""
DOUBLE_MODEL = b"""
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        arrays = [pb_utils.get_input_tensor_by_name(r, "input").as_numpy() for r in requests]
        return [pb_utils.InferenceResponse([pb_utils.Tensor("output", a * 2)]) for a in arrays]
"""


def measure() -> Iterator[Row]:
    for benchmark in (measure_hits, measure_swaps):
        with tempfile.TemporaryDirectory() as folder:
            yield from benchmark(Path(folder))


def measure_hits(folder: Path) -> Iterator[Row]:
    sc.publish(folder, "double", {}, files={"model.py": DOUBLE_MODEL}, config=DOUBLE_CONFIG)
    requests = random_workload(KIB, KIB).requests
    with sc.Cache("256MiB") as cache, sc.Repository(folder, cache=cache) as repo:
        ours = Snippet('answer = repo.infer("double", request)', {"repo": repo})
        warm("servecore", ours.answer, requests)
        misses = cache.stats().misses
        rounds = {"ours": ours.round(requests)}
        try:
            with triton.serve(folder) as server:
                warm("Triton", lambda request: server.infer("double", request), requests)
                peer = f"inside Triton {server.get('/v2')['version']}"
                medians = interleave(rounds | {peer: triton_round(server, requests)}, HIT_ROUNDS)
            row = speed_up(HIT_LABEL, medians["ours"], Timing(peer, medians[peer]), at_least=3)
        except PeerUnavailableError as error:
            alone = duration(interleave(rounds, HIT_ROUNDS)["ours"])
            row = Row(HIT_LABEL, alone, f"not measured: {error}", "-", ">= 3x")
        require(ours.answer(requests[0]).cached, "repo.infer answers from the cache")
        require(cache.stats().misses == misses, "every timed repo.infer was a hit")
    yield row


def warm(name: str, infer: Callable[[Tensors], Tensors], requests: list[Tensors]) -> None:
    for request in requests * 2:  # A miss, then a hit.
        doubled = np.array_equal(infer(request)["output"], request["input"] * 2)
        require(doubled, f"{name} doubles its input")


def triton_round(server: triton.Triton, requests: list[Tensors]) -> Round:
    sent = server.statistics("double")["success"]["count"]

    def send(batch: list[Tensors]) -> int:
        """Returns the nanoseconds that Triton has spent on all requests so far."""
        nonlocal sent
        for request in batch:
            server.infer("double", request)
        sent += len(batch)
        totals = server.statistics("double")
        counts = totals["success"]["count"], totals["cache_hit"]["count"]
        require(counts == (sent, sent - len(requests)), "Triton counts each request as a hit")
        return totals["success"]["ns"]

    def run() -> float:
        before = send(requests)  # Warms the CPU caches after the previous contender.
        return (send(requests * TRITON_PASSES) - before) / 1e9 / (len(requests) * TRITON_PASSES)

    return run


def measure_swaps(folder: Path) -> Iterator[Row]:
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((LAYERS, WIDTH, WIDTH), np.float32) / np.float32(WIDTH**0.5)
    request = {"x": rng.standard_normal((BATCH, WIDTH), np.float32)}
    expected = request["x"]
    for layer in weights:
        expected = np.tanh(expected @ layer)

    def publish(version: int) -> None:
        sc.publish(folder, "mlp", {}, files={"model.onnx": mlp(weights, version)}, keep=2)

    def time_until(done: Callable[[], bool], versions: set[int]) -> list[float]:
        seconds: list[float] = []
        while not seconds or not done():
            start = time.perf_counter()
            answer = repo.infer("mlp", request)
            seconds.append(time.perf_counter() - start)
            right = abs(answer["y"][0, 0] - expected[0, 0] - answer.version) < 1e-3
            require(right and answer.version in versions, "an answer matches its version")
        return seconds

    def after(seconds: float) -> Callable[[], bool]:
        end = time.perf_counter() + seconds
        return lambda: time.perf_counter() > end

    steady, swapping = [], []
    publish(1)
    with sc.Repository(folder, control="explicit") as repo:
        repo.load("mlp").result()
        for version in range(2, SWAPS + 2):
            publish(version)
            time_until(after(STEADY_SECONDS / 10), {version - 1})  # Warms the CPU caches.
            steady.append(time_until(after(STEADY_SECONDS), {version - 1}))
            swap = repo.load("mlp")
            swapping.append(time_until(swap.done, {version - 1, version}))
            swap.result()

    summaries = summarize(swapping), summarize(steady)
    for name in summaries[0]:
        ours, floor = (summary[name] for summary in summaries)
        yield Row(
            f"8 MiB ONNX model, {name}",
            f"{duration(ours)} ({sum(map(len, swapping))} requests in {SWAPS} swaps)",
            str(Timing("steady", floor)),
            f"{ours / floor:.2f}x as long",
        )


def summarize(rounds: list[list[float]]) -> dict[str, float]:
    p50, p99 = np.percentile(np.concatenate(rounds), [50, 99])
    return {"p50": p50, "p99": p99, "slowest of a round": statistics.median(map(max, rounds))}


def mlp(weights: NDArray[np.float32], version: int) -> bytes:
    """Returns an ONNX multilayer perceptron that adds its version number to its output."""
    helper, constant = onnx.helper, onnx.numpy_helper.from_array
    nodes, constants, last = [], [constant(np.array(version, np.float32), "version")], "x"
    for index, layer in enumerate(weights):
        constants.append(constant(layer, f"w{index}"))
        nodes.append(helper.make_node("MatMul", [last, f"w{index}"], [f"z{index}"]))
        nodes.append(helper.make_node("Tanh", [f"z{index}"], [last := f"h{index}"]))
    nodes.append(helper.make_node("Add", [last, "version"], ["y"]))
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n", WIDTH]) for n in "xy")
    graph = helper.make_graph(nodes, "mlp", [x], [y], constants)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    return bytes(model.SerializeToString())

"""The latency and correctness of HTTP requests, compared with a real Triton server.

Both servers read the same repository of Python models, and have caches of the same size. An
unmodified `tritonclient.http` sends binary tensors to each server in turn, one request at a time,
on a persistent connection. A figure is the client's whole `infer` call. Every answer is checked.
"""

import contextlib
import itertools
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.http import InferenceServerClient

from bench.harness.processes import HOST, free_port
from bench.harness.table import KIB, MIB, Row, Timing, duration, speed_up
from bench.harness.timing import Round, interleave, require
from bench.harness.venvs import PeerUnavailableError
from bench.harness.workloads import IMAGE_BYTES, IMAGE_LABEL, LOGITS_BYTES, random_workload
from bench.serving import probes, triton
from servecore.malloc import keep_freed_memory

# label: request bytes, response bytes, requests in a round, and the target for hits
SIZES = {
    "1 KiB": (KIB, KIB, 8, 1),
    IMAGE_LABEL: (IMAGE_BYTES, LOGITS_BYTES, 4, 1.5),
    "4 MiB": (4 * MIB, 4 * MIB, 1, 1.5),
}
ROUNDS = 101
OURS = "servecore"
FLAGS = ("--model-control-mode=explicit", "--load-model=*")

CONFIG = """
backend: "python"
input {{ name: "input" data_type: TYPE_FP32 dims: -1 }}
output {{ name: "output" data_type: TYPE_FP32 dims: {count} }}
instance_group {{ kind: KIND_CPU }}
response_cache {{ enable: true }}
"""
MODEL = """
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def execute(self, requests):
        arrays = [pb_utils.get_input_tensor_by_name(r, "input").as_numpy() for r in requests]
        tensors = [pb_utils.Tensor("output", array[:{count}] * 2) for array in arrays]
        return [pb_utils.InferenceResponse([tensor]) for tensor in tensors]
"""


def measure() -> Iterator[Row]:
    keep_freed_memory()  # Otherwise the client's page faults would dominate both figures.
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        write_models(folder)
        probes.write_models(folder)

        ports, absent = {OURS: stack.enter_context(serve(folder))}, ""
        try:
            server = stack.enter_context(triton.serve(folder, *FLAGS))
            ports[f"Triton {server.get('/v2')['version']}"] = server.port
        except PeerUnavailableError as error:
            absent = f"not measured: {error}"
        clients = {name: stack.enter_context(connect(port)) for name, port in ports.items()}
        peer = next((name for name in clients if name != OURS), None)

        for kind, label in itertools.product(("hit", "miss"), SIZES):
            medians, title = compare(clients, label, hits=kind == "hit"), f"HTTP {kind}, {label}"
            if peer is None:
                yield Row(title, duration(medians[OURS]), absent, "-")
                continue
            target = SIZES[label][3] if kind == "hit" else None
            yield speed_up(title, medians[OURS], Timing(peer, medians[peer]), at_least=target)

        for title, (probe, wanted) in probes.PROBES.items():
            ours = probe(clients[OURS], folder)
            theirs = f"{probe(clients[peer], folder)} ({peer})" if peer else absent
            yield Row(title, ours, theirs, "-", wanted, ours == wanted)


def write_models(folder: Path) -> None:
    for _, response_bytes, _, _ in SIZES.values():
        config, model = (text.format(count=response_bytes // 4) for text in (CONFIG, MODEL))
        probes.write_model(folder / model_name(response_bytes), config, model)


def model_name(response_bytes: int) -> str:
    return f"double_{response_bytes}"


def compare(
    clients: dict[str, Any],
    label: str,
    *,
    hits: bool,
    inputs_of: Callable[[NDArray[np.float32]], list[Any]] = probes.inputs_of,
) -> dict[str, float]:
    request_bytes, response_bytes, passes, _ = SIZES[label]
    model = model_name(response_bytes)
    arrays = [request["input"] for request in random_workload(request_bytes, 0).requests]

    def send(client: Any, array: NDArray[np.float32]) -> float:
        inputs = inputs_of(array)
        start = time.perf_counter()
        answer = client.infer(model, inputs).as_numpy("output")
        seconds = time.perf_counter() - start
        require(np.array_equal(answer, array[: response_bytes // 4] * 2), f"{model} doubles")
        return seconds

    def round_of(client: Any) -> Round:
        requests = itertools.cycle(arrays) if hits else never_repeating(arrays[0])
        for _ in arrays:
            send(client, next(requests))

        def run() -> float:
            send(client, next(requests))  # Warms the CPU caches after the other server.
            return sum(send(client, next(requests)) for _ in range(passes)) / passes

        return run

    def count_hits(client: Any) -> int:
        (statistics,) = client.get_inference_statistics(model)["model_stats"]
        return int(statistics["inference_stats"]["cache_hit"].get("count", 0))

    rounds = {name: round_of(client) for name, client in clients.items()}
    before = {name: count_hits(client) for name, client in clients.items()}
    medians = interleave(rounds, ROUNDS)
    expected = ROUNDS * (passes + 1) if hits else 0
    for name, client in clients.items():
        require(count_hits(client) - before[name] == expected, f"{name} counts {expected} hits")
    return medians


def never_repeating(array: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
    array = array.copy()
    for number in itertools.count(1):
        array[0] = number
        yield array


def connect(port: int) -> Any:
    return InferenceServerClient(f"{HOST}:{port}", concurrency=probes.CONCURRENT_REQUESTS)


@contextlib.contextmanager
def serve(repository: Path, *flags: str) -> Iterator[int]:
    """Runs `servecore serve`, and yields its port."""
    port = free_port()
    command = [sys.executable, "-m", "servecore", "serve", f"--model-repository={repository}"]
    command += [f"--cache-config=local,size={triton.CACHE_BYTES}", f"--http-port={port}", *FLAGS]
    command += flags
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True)
        try:
            deadline = time.monotonic() + triton.WAIT_SECONDS
            while not is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    require(False, f"servecore starts, but it said {log.read()[-2000:]}")
                time.sleep(0.05)
            yield port
        finally:
            triton.stop(server)


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0

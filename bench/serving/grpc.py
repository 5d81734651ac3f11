"""The latency of gRPC cache hits, compared with a real Triton server.

The models and the method are those of the `http` benchmark. An unmodified `tritonclient.grpc` sends
raw tensors to each server in turn, one request at a time.
"""

import contextlib
import functools
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import InferenceServerClient, InferInput

from bench.harness.processes import HOST, free_port
from bench.harness.table import Row, Timing, duration, speed_up
from bench.harness.venvs import PeerUnavailableError
from bench.harness.workloads import IMAGE_LABEL
from bench.serving import http, triton
from servecore.malloc import keep_freed_memory

TARGETS = {"1 KiB": None, IMAGE_LABEL: 1.3}


def measure() -> Iterator[Row]:
    keep_freed_memory()  # Otherwise the client's page faults would dominate both figures.
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        http.write_models(folder)

        stack.enter_context(http.serve(folder, *flags_for(port := free_port())))
        clients, peer, absent = {http.OURS: stack.enter_context(connect(port))}, None, ""
        try:
            flags = *http.FLAGS, *flags_for(port := free_port())
            peer = (
                f"Triton {stack.enter_context(triton.serve(folder, *flags)).get('/v2')['version']}"
            )
            clients[peer] = stack.enter_context(connect(port))
        except PeerUnavailableError as error:
            absent = f"not measured: {error}"

        for label, target in TARGETS.items():
            medians = http.compare(clients, label, hits=True, inputs_of=inputs_of)
            title, ours = f"gRPC hit, {label}", medians[http.OURS]
            if peer is None:
                yield Row(title, duration(ours), absent, "-")
            else:
                yield speed_up(title, ours, Timing(peer, medians[peer]), at_least=target)


def flags_for(port: int) -> tuple[str, ...]:
    return "--allow-grpc=true", f"--grpc-address={HOST}", f"--grpc-port={port}"


def connect(port: int) -> Any:
    """Returns a client whose statistics are a dict, as the HTTP client's are."""
    client = InferenceServerClient(f"{HOST}:{port}")
    client.get_inference_statistics = functools.partial(
        client.get_inference_statistics, as_json=True
    )
    return client


def inputs_of(array: NDArray[np.float32]) -> list[Any]:
    return [InferInput("input", list(array.shape), "FP32").set_data_from_numpy(array)]

"""Runs a real Triton server on loopback, without a GPU, with its Python backend and local cache.

The server comes from the nvidia-pytriton wheel, which is installed in a separate venv on first use.
"""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bench.harness.processes import HOST, free_port
from bench.harness.timing import require
from bench.harness.venvs import BUILD, PYTHON_VERSION, PeerUnavailableError, install

REQUIREMENT = "nvidia-pytriton==0.7.0"
HOME = BUILD / "triton"
CACHE_BYTES = 256 << 20
WAIT_SECONDS = 60

_PACKAGES = HOME / "lib" / f"python{PYTHON_VERSION}" / "site-packages"
_SERVER = _PACKAGES / "pytriton" / "tritonserver"
_JSON_LENGTH = "Inference-Header-Content-Length"

Arrays = dict[str, NDArray[np.float32]]


class Triton:
    """One connection to a running server."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.connection = http.client.HTTPConnection(HOST, port, timeout=WAIT_SECONDS)

    def connect(self) -> bool:
        try:
            self.connection.connect()
        except ConnectionRefusedError:
            return False
        return True

    def get(self, path: str) -> Any:
        self.connection.request("GET", path)
        response = self.connection.getresponse()
        body = response.read()
        require(response.status == 200, f"Triton answers {path}, but it said {body!r}")
        return json.loads(body)

    def statistics(self, model: str) -> dict[str, dict[str, int]]:
        """Returns the total `count` and `ns` of each statistic, such as `success`."""
        return dict(self.get(f"/v2/models/{model}/stats")["model_stats"][0]["inference_stats"])

    def infer(self, model: str, inputs: Arrays) -> Arrays:
        """Sends and receives float32 tensors in binary."""
        tensors = [
            {"name": name, "datatype": "FP32", "shape": array.shape}
            | {"parameters": {"binary_data_size": array.nbytes}}
            for name, array in inputs.items()
        ]
        head = json.dumps({"inputs": tensors, "parameters": {"binary_data_output": True}}).encode()
        body = head + b"".join(array.tobytes() for array in inputs.values())
        self.connection.request(
            "POST", f"/v2/models/{model}/infer", body, {_JSON_LENGTH: len(head)}
        )
        response = self.connection.getresponse()
        body = response.read()
        require(response.status == 200, f"Triton runs {model}, but it said {body[:500]!r}")
        offset, outputs = int(response.headers[_JSON_LENGTH]), {}
        for output in json.loads(body[:offset])["outputs"]:
            array = np.ndarray(output["shape"], np.float32, body, offset)
            outputs[output["name"]] = array
            offset += array.nbytes
        return outputs


def set_up_python_backend() -> None:
    backend = HOME / "backends" / "python"
    stub = _SERVER / "python_backend_stubs" / PYTHON_VERSION / "triton_python_backend_stub"
    shutil.copytree(_SERVER / "backends" / "python", backend, dirs_exist_ok=True)
    Path(shutil.copy(stub, backend)).chmod(0o755)


def command(repository: Path, port: int, *flags: str) -> list[str]:
    return [
        str(_SERVER / "bin" / "tritonserver"),
        f"--model-repository={repository}",
        f"--backend-directory={HOME / 'backends'}",
        f"--cache-directory={_SERVER / 'caches'}",
        f"--cache-config=local,size={CACHE_BYTES}",
        f"--http-address={HOST}",
        f"--http-port={port}",
        *(f"--allow-{service}=false" for service in ("grpc", "metrics", "sagemaker", "vertex-ai")),
        *flags,
    ]


def environment() -> dict[str, str]:
    return os.environ | {
        # Triton's venv must be first, or the backend finds another NumPy and returns empty tensors.
        "PATH": f"{HOME / 'bin'}:{os.environ['PATH']}",
        "LD_LIBRARY_PATH": f"{sys.base_prefix}/lib:{_PACKAGES / 'nvidia_pytriton.libs'}",
    }


@contextlib.contextmanager
def serve(repository: Path, *flags: str) -> Iterator[Triton]:
    """Serves every model in a repository over HTTP. Raises PeerUnavailableError."""
    install(HOME, REQUIREMENT, set_up_python_backend)
    port = free_port()
    with tempfile.TemporaryFile("a+", errors="replace") as log:
        try:
            server = subprocess.Popen(
                command(repository, port, *flags),
                env=environment(),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        except OSError as error:
            raise PeerUnavailableError(f"Triton could not be run: {error.strerror}") from error
        try:
            triton, deadline = Triton(port), time.monotonic() + WAIT_SECONDS
            while not triton.connect():  # It listens once its models have loaded.
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    print(log.read()[-2000:], file=sys.stderr)
                    raise PeerUnavailableError("Triton did not start")
                time.sleep(0.05)
            with contextlib.closing(triton.connection):
                yield triton
        finally:
            stop(server)


def stop(server: subprocess.Popen[bytes]) -> None:
    server.terminate()  # SIGTERM first, so that the backend removes its shared memory.
    try:
        server.wait(WAIT_SECONDS)
    except subprocess.TimeoutExpired:
        os.killpg(server.pid, signal.SIGKILL)
        server.wait()

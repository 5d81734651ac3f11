"""A running server. Its processes are stopped with SIGSTOP except while it is being used."""

import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from bench.harness.processes import HOST, free_port
from bench.harness.timing import InvalidMeasurementError, require
from bench.harness.venvs import BUILD, PeerUnavailableError
from bench.serving import triton
from bench.serving.batching import wire, wrk
from bench.serving.batching.contenders import OURS, Contender, Launch, Settings, copies
from bench.serving.batching.models import Rows
from bench.serving.batching.traffic import Traffic

# A MiniLM row's last digits depend on the padding of the batch that computed it.
TOLERANCE = 1e-5


class Server:
    def __init__(self, contender: Contender, launch: Launch) -> None:
        self.contender, self.settings = contender, launch.settings
        self._folder, self._port = launch.folder, launch.port
        launch.traffic.write_weights(launch.folder)
        environment = os.environ | contender.environment
        environment |= {
            "BENCH_MODEL": launch.traffic.model,
            "BENCH_FOLDER": str(launch.folder),
            "BENCH_SETTINGS": json.dumps(launch.settings),
            "HF_HUB_OFFLINE": "1",
            "PYTHONPATH": str(BUILD.parent),
            "TMPDIR": str(launch.folder),  # The peers leave their Unix sockets there.
        }
        with (launch.folder / "log").open("w") as log:
            self._process = subprocess.Popen(
                contender.command(launch),
                env=environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + triton.WAIT_SECONDS
        while (
            len(list(self._folder.glob("*.loaded"))) < copies(self.settings) or not self._answers()
        ):
            if self._process.poll() is not None or time.monotonic() > deadline:
                print((self._folder / "log").read_text(errors="replace")[-2000:], file=sys.stderr)
                error = InvalidMeasurementError if self.contender is OURS else PeerUnavailableError
                raise error(f"{self.contender.name} did not start")
            time.sleep(0.05)
        self._signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        self._signal(signal.SIGCONT)
        yield
        self._signal(signal.SIGSTOP)

    def close(self) -> None:
        self._signal(signal.SIGCONT)
        triton.stop(self._process)
        self._signal(signal.SIGKILL)  # LitServe's children outlive it.

    def load(self, requests: list[Rows], seconds: float, connections: int) -> wrk.Load:
        """Prepares to send `requests`. The server must be resumed before the load starts."""
        messages = map(self.contender.endpoint.http_request, requests)
        return wrk.Load(self._port, messages, seconds, connections)

    def check(self, requests: list[Rows], expected: list[Rows]) -> None:
        """Sends the requests concurrently, so that they are batched, and checks each answer."""
        with ThreadPoolExecutor(wrk.CONNECTIONS) as pool:
            for answer, rows in zip(pool.map(self._infer, requests), expected, strict=True):
                right = answer.size == rows.size and np.allclose(answer, rows.ravel(), 0, TOLERANCE)
                require(right, f"{self.contender.name} answers as the model does")

    def hits(self) -> int:
        """Returns how many requests the server has answered from its cache."""
        if not self.contender.has_cache:
            return 0
        client = triton.Triton(self._port)
        with contextlib.closing(client.connection):
            return client.statistics(wire.MODEL)["cache_hit"]["count"]

    def _infer(self, rows: Rows) -> Rows:
        headers, body = self.contender.endpoint.encode(rows)
        with self._connect() as connection:
            connection.request("POST", self.contender.endpoint.path, body, headers)
            response = connection.getresponse()
            body = response.read()
        name = self.contender.name
        require(response.status == 200, f"{name} answers, but it said {body[:500]!r}")
        return np.frombuffer(body[int(response.headers.get(wire.JSON_LENGTH, 0)) :], np.float32)

    def _answers(self) -> bool:
        path = f"/v2/models/{wire.MODEL}/ready" if self.contender.has_cache else "/"
        with contextlib.suppress(ConnectionError), self._connect() as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
        return False

    def _connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        connection = http.client.HTTPConnection(HOST, self._port, timeout=triton.WAIT_SECONDS)
        return contextlib.closing(connection)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, number)


@contextlib.contextmanager
def start(contender: Contender, traffic: Traffic, each: list[Settings]) -> Iterator[list[Server]]:
    """Yields a server for each of the settings. They start together, and stop together."""
    servers: list[Server] = []
    ports: set[int] = set()
    while len(ports) < len(each):
        ports.add(free_port())
    with tempfile.TemporaryDirectory() as root:
        try:
            for settings, port in zip(each, ports, strict=True):
                (folder := Path(root, str(port))).mkdir()
                servers.append(Server(contender, Launch(traffic, settings, folder, port)))
            for server in servers:
                server.wait_until_ready()
            yield servers
        finally:
            with ThreadPoolExecutor(len(each)) as pool:
                list(pool.map(Server.close, servers))

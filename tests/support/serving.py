"""Real `servecore serve` processes on loopback, each on a free port."""

import contextlib
import dataclasses
import http.client
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import tritonclient.http as triton
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.utils import np_to_triton_dtype
from waiting import DEADLINE, eventually

HOST = "127.0.0.1"


def as_inputs(arrays, *, binary=True):
    """Return a dict of arrays as Triton's client takes it."""
    return [
        triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)).set_data_from_numpy(
            x, binary_data=binary
        )
        for name, x in arrays.items()
    ]


def samples_in(text):
    """Return {(name, *label values): value}, with the labels in the order of their names."""
    found = [
        ((sample.name, *(value for _, value in sorted(sample.labels.items()))), sample.value)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    ]
    assert len(dict(found)) == len(found), "a sample is repeated"
    return dict(found)


@dataclasses.dataclass(frozen=True)
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)


class Connection(http.client.HTTPConnection):
    """For what Triton's client cannot send or does not show. It stays with one worker."""

    def begin(self, path, body=None, headers=()):
        """Send a GET, or a POST if there is a body. A dict is sent as JSON."""
        body = json.dumps(body).encode() if isinstance(body, dict) else body
        self.request("GET" if body is None else "POST", path, body, dict(headers))
        return self

    def reply(self):
        with self.getresponse() as response:
            return Reply(response.status, response.headers, response.read())

    def ask(self, path, body=None, headers=()):
        return self.begin(path, body, headers).reply()

    def metrics(self):
        return samples_in(self.ask("/metrics").body.decode())


class Server(contextlib.ExitStack):
    """Serves the folder `models` until closed. Unless `wait` is false, it is ready once made."""

    def __init__(self, models, *flags, env=(), wait=True):
        super().__init__()
        with contextlib.ExitStack() as stack:
            self._logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            command = [sys.executable, "-m", "servecore", "serve", "--model-repository", models]
            with (self._logs / "out").open("w") as out, (self._logs / "err").open("w") as err:
                self.process = subprocess.Popen(
                    [*map(str, (*command, "--http-port", 0, *flags))],
                    stdout=out,
                    stderr=err,
                    env=os.environ | dict(env),
                    start_new_session=True,
                )
            stack.callback(self._end)
            if wait:
                self.wait_until_serving()
            self.push(stack.pop_all())

    @property
    def stdout(self):
        return (self._logs / "out").read_text()

    @property
    def stderr(self):
        return (self._logs / "err").read_text()

    def wait_until_serving(self):
        def announced():
            assert self.process.poll() is None, self.stderr
            return re.search(r"^Serving on https?://(.+):(\d+)\n", self.stdout, re.MULTILINE)

        found = eventually(announced)
        self.host, self.port = found[1], int(found[2])
        self.address = f"{self.host}:{self.port}"

    def client(self):
        """Return an unchanged `tritonclient.http` client."""
        client = triton.InferenceServerClient(
            self.address, connection_timeout=DEADLINE, network_timeout=DEADLINE
        )
        return self.enter_context(client)

    def connect(self):
        connection = Connection(self.host, self.port, timeout=DEADLINE)
        self.callback(connection.close)
        connection.connect()
        return connection

    def ask(self, path, body=None, headers=()):
        with contextlib.closing(Connection(self.host, self.port, timeout=DEADLINE)) as connection:
            return connection.ask(path, body, headers)

    def metrics(self):
        return samples_in(self.ask("/metrics").body.decode())

    def wait(self):
        """Return the exit status."""
        return self.process.wait(DEADLINE)

    def stop(self):
        self.process.terminate()
        return self.wait()

    def _end(self):
        try:
            self.stop()
        finally:
            if self.process.returncode is None:
                os.killpg(self.process.pid, signal.SIGKILL)
                self.process.wait()

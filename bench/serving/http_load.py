"""Requests a second under `wrk`, with 32 connections and one worker, beside a real Triton server.

Both servers read the same Python models, and take turns in a new order every round. wrk shares the
cores with them. Each case's answer is checked first, and its hits are counted afterwards.
"""

import contextlib
import dataclasses
import itertools
import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from bench.harness.table import KIB, MIB, Row
from bench.harness.timing import require
from bench.harness.venvs import PeerUnavailableError
from bench.harness.workloads import IMAGE_BYTES, IMAGE_LABEL, LOGITS_BYTES
from bench.serving import http, probes, triton
from bench.serving.batching import wrk
from bench.serving.batching.models import Rows
from bench.serving.batching.wire import JSON_LENGTH, Endpoint, Message

ROUNDS = 5
SECONDS = 0.8
DISTINCT_REQUESTS = 20_000  # of ids, and of a round's misses

_numbers = itertools.count(1)


@dataclasses.dataclass(frozen=True)
class Case:
    label: str
    at_least: float | None
    request_bytes: int = KIB
    response_bytes: int = KIB
    has_ids: bool = False
    is_json: bool = False
    hits: bool = True
    distinct: int = 1  # how many different tensors the hits have

    @property
    def model(self) -> str:
        return http.model_name(self.response_bytes)

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(f"/v2/models/{self.model}/infer", self.encode)

    def array(self) -> Rows:
        return np.random.default_rng(0).random(self.request_bytes // 4, np.float32)

    def encode(self, array: Rows) -> Message:
        tensor = {"name": "input", "datatype": "FP32", "shape": array.shape}
        if self.is_json:
            return {}, json.dumps({"inputs": [tensor | {"data": array.tolist()}]}).encode()
        request = {
            **({"id": str(next(_numbers))} if self.has_ids else {}),
            "inputs": [tensor | {"parameters": {"binary_data_size": array.nbytes}}],
            "parameters": {"binary_data_output": True},
        }
        head = json.dumps(request).encode()
        return {JSON_LENGTH: str(len(head))}, head + array.tobytes()

    def requests(self) -> Iterator[bytes]:
        array, endpoint = self.array(), self.endpoint
        for n in range(DISTINCT_REQUESTS if self.has_ids or not self.hits else self.distinct):
            array[0] = -(n % self.distinct) if self.hits else next(_numbers)
            yield endpoint.http_request(array)


CASES = (
    Case("1 KiB hits", 2),
    Case("1 KiB hits, each with its own id", 2, has_ids=True),
    Case("1 KiB hits, as JSON", 1, is_json=True),
    # More than servecore remembers the JSON of, so each is parsed and formatted.
    Case("1 KiB hits, as JSON, 2,000 in turn", None, is_json=True, distinct=2000),
    Case("1 KiB misses", 1, hits=False),
    Case(f"{IMAGE_LABEL} hits", None, IMAGE_BYTES, LOGITS_BYTES),
    Case("4 MiB hits", None, 4 * MIB, 4 * MIB),
)


def measure() -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for size in {case.response_bytes for case in CASES}:
            config, model = (text.format(count=size // 4) for text in (http.CONFIG, http.MODEL))
            probes.write_model(folder / http.model_name(size), config, model)
        ports, peer = [stack.enter_context(http.serve(folder))], ""
        try:
            server = stack.enter_context(triton.serve(folder))
            peer = f"Triton {server.get('/v2')['version']}"
            ports.append(server.port)
        except PeerUnavailableError as error:
            peer = f"not measured: {error}"
        for case in CASES:
            title, (ours, *theirs) = f"HTTP under load, {case.label}", take_turns(case, ports)
            if not theirs:
                yield Row(title, str(ours), peer, "-")
                continue
            ratio, least = ours.per_second / theirs[0].per_second, case.at_least
            cells = title, str(ours), f"{theirs[0]} ({peer})", f"{ratio:.2f}x as many"
            yield Row(*cells) if least is None else Row(*cells, f">= {least:g}x", ratio >= least)


def take_turns(case: Case, ports: list[int]) -> list[wrk.Result]:
    for port in ports:
        check_answer(case, port)
        if case.hits:  # this fills the cache
            first = itertools.islice(case.requests(), case.distinct)
            with wrk.Load(port, first, triton.WAIT_SECONDS, 1) as load:
                load.run()
    results: dict[int, list[wrk.Result]] = {port: [] for port in ports}
    before, rng = {port: count_hits(case, port) for port in ports}, random.Random(0)
    for _ in range(ROUNDS):
        requests = list(case.requests())
        for port in rng.sample(ports, len(ports)):
            with wrk.Load(port, requests, SECONDS, wrk.CONNECTIONS, repeat=case.hits) as load:
                results[port].append(load.run())
    for port, rounds in results.items():
        expected = sum(result.requests for result in rounds) if case.hits else 0
        counted = count_hits(case, port) - before[port]
        require(counted == expected, f"{case.label}: {expected} hits are counted, not {counted}")
    return [wrk.median(rounds) for rounds in results.values()]


def check_answer(case: Case, port: int) -> None:
    headers, body = case.encode(array := case.array())
    with contextlib.closing(triton.Triton(port).connection) as connection:
        connection.request("POST", case.endpoint.path, body, headers)
        response = connection.getresponse()
        body = response.read()
    require(response.status == 200, f"{case.model} runs, but the server said {body[:500]!r}")
    if case.is_json:
        answer = np.array(json.loads(body)["outputs"][0]["data"], np.float32)
    else:
        answer = np.frombuffer(body[int(response.headers[JSON_LENGTH]) :], np.float32)
    require(np.array_equal(answer, array[: case.response_bytes // 4] * 2), f"{case.model} doubles")


def count_hits(case: Case, port: int) -> int:
    with contextlib.closing((server := triton.Triton(port)).connection):
        return server.statistics(case.model)["cache_hit"]["count"]

"""Requests a second, p50 and p99 with 32 connections, beside Triton, LitServe and Mosec.

Every server runs the same model code, with its batcher on, and its cache if it has one. Each is
tuned first, and its answers are checked against the model run directly. The servers then take
turns in rounds of the same requests from `wrk`, while the others are stopped. A figure is the
median over the rounds. Any status but 200 stops the run, as does a hit on distinct traffic.

A MiniLM round is a fixed Zipf stream, none of whose texts is cached at its start. The share of
rows that repeat is counted in the stream, and does not depend on a server's speed. servecore
caches each row, and Triton each whole request.
"""

import contextlib
import shutil
import statistics
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from bench.harness.table import Row
from bench.harness.venvs import PeerUnavailableError
from bench.serving.batching import rounds, wrk
from bench.serving.batching.contenders import OURS, PEERS
from bench.serving.batching.server import Server, start
from bench.serving.batching.traffic import FOREST, MINILM, SLEEP, Traffic, repeat_share

TRAFFIC = {traffic.model: traffic for traffic in (SLEEP, FOREST, MINILM)}


@dataclass(frozen=True)
class Comparison(Row):
    """A row that keeps the figures of its servers, by name, for the plot."""

    results: dict[str, wrk.Result] = field(default_factory=dict)


def measure(model: str) -> Iterator[Row]:
    traffic = TRAFFIC[model]
    if not shutil.which("wrk"):
        yield Row(traffic.label, "not measured: wrk is not installed", "-", "-")
        return
    requests = traffic.requests(wrk.CONNECTIONS, rounds.CHECK_SEED)
    with tempfile.TemporaryDirectory() as folder:
        expected = list(map(traffic.load_model(Path(folder)), requests))

    servers: list[Server] = []
    absent = []
    with contextlib.ExitStack() as stack:
        for contender in (OURS, *PEERS):
            try:
                contender.install()
                settings = rounds.tune(contender, traffic)
                servers += stack.enter_context(start(contender, traffic, [settings]))
            except PeerUnavailableError as error:
                absent.append(f"not measured: {error}")
        for server in servers:
            with server.resumed():
                server.check(requests, expected)
        results = rounds.take_turns(servers, traffic, traffic.timing)

    label = describe(traffic)
    peers = {server.contender.name: result for server, result in zip(servers, results, strict=True)}
    ours = peers.pop(OURS.name)
    for rank, name in enumerate(sorted(peers, key=lambda name: -peers[name].per_second)):
        ratio = ours.per_second / peers[name].per_second
        cells = (label, str(ours), f"{peers[name]} ({name})", f"{ratio:.2f}x as fast")
        target, met = (f">= {traffic.target:g}x", ratio >= traffic.target)
        figures = {OURS.name: ours, name: peers[name]}
        if rank == 0:  # The target is set against the fastest peer.
            yield Comparison(*cells, target, met, figures)
        else:
            yield Comparison(*cells, results=figures)
    for reason in absent:
        yield Comparison(label, str(ours), reason, "-", results={OURS.name: ours})


def describe(traffic: Traffic) -> str:
    if not traffic.rows_repeat:
        return traffic.label
    timing = traffic.timing
    streams = (traffic.requests(timing.requests, seed) for seed in rounds.round_seeds(timing))
    return f"{traffic.label}, {statistics.mean(map(repeat_share, streams)):.0%} of rows repeat"

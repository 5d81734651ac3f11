"""The p99 of hits while misses saturate a model that releases the GIL, against one batch's time.

32 connections send distinct requests to one instance of the model. One more connection repeats a
cached request, back to back, and the server's statistics must count exactly those as hits.
servecore and Triton have the same settings, and take turns. A figure is the median over the rounds.

One batch's time is the shortest of a full batch run directly, with no server competing for the
cores. The target is for MiniLM. The model that sleeps is reported too: its misses are so quick that
they load the front end as much as the model.
"""

import contextlib
import math
import shutil
import tempfile
import time
import timeit
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from bench.harness.table import Row, Timing, duration, overhead
from bench.harness.timing import require
from bench.harness.venvs import PeerUnavailableError
from bench.serving.batching import rounds, wrk
from bench.serving.batching.contenders import OURS, TRITON
from bench.serving.batching.models import Rows
from bench.serving.batching.server import Server, start
from bench.serving.batching.traffic import MINILM, SLEEP, Rounds, Traffic, distinct_texts

HITS = Rounds(3, 20_000, 1.5)
MARGIN_SECONDS = 0.5  # The misses start this long before the hits, and end this long after them.


def measure() -> Iterator[Row]:
    if not shutil.which("wrk"):
        yield Row("hits during misses", "not measured: wrk is not installed", "-", "-")
        return
    minilm = replace(MINILM, requests=distinct_texts, rows_repeat=False)
    yield from compare("MiniLM", minilm, most_misses=4_000, at_most=0.1)
    yield from compare("the 5 ms model", SLEEP, most_misses=25_000, at_most=None)


def compare(name: str, traffic: Traffic, most_misses: int, at_most: float | None) -> Iterator[Row]:
    settings = rounds.untuned(traffic)
    requests = traffic.requests(settings["batch"], rounds.CHECK_SEED)
    with tempfile.TemporaryDirectory() as folder:
        model, batch = traffic.load_model(Path(folder)), np.concatenate(requests)
    expected, batch_seconds = list(map(model, requests)), math.inf

    with contextlib.ExitStack() as stack:
        servers, theirs = [*stack.enter_context(start(OURS, traffic, [settings]))], ""
        try:
            TRITON.install()
            servers += stack.enter_context(start(TRITON, traffic, [settings]))
        except PeerUnavailableError as error:
            theirs = f"not measured: {error}"
        results: dict[Server, list[wrk.Result]] = {server: [] for server in servers}
        for server in servers:
            with server.resumed():
                server.check(requests, expected)  # as misses
                server.check(requests, expected)  # as hits
        for seed in rounds.round_seeds(HITS):
            batch_seconds = min(batch_seconds, *timeit.repeat(lambda: model(batch), number=1))
            misses = traffic.requests(most_misses, seed)
            for server in servers if seed % 2 else reversed(servers):
                results[server].append(hits_during(server, misses, requests[0]))

    ours, *peer = map(wrk.median, results.values())
    label = f"p99 of hits, misses saturate {name}"
    yield overhead(
        label, ours.p99, Timing(f"a batch of {len(batch)}", batch_seconds), at_most=at_most
    )
    if peer:
        yield overhead(label, ours.p99, Timing(TRITON.name, peer[0].p99))
    else:
        yield Row(label, duration(ours.p99), theirs, "-")


def hits_during(server: Server, misses: list[Rows], hit: Rows) -> wrk.Result:
    name = server.contender.name
    with (
        server.load(misses, HITS.seconds + 2 * MARGIN_SECONDS, wrk.CONNECTIONS) as background,
        server.load([hit] * HITS.requests, HITS.seconds, connections=1) as foreground,
        server.resumed(),
    ):
        before = server.hits()
        background.start()
        time.sleep(MARGIN_SECONDS)
        result = foreground.run()
        require(background.is_running(), f"{name} has misses for as long as it has hits")
        background.result()
        require(server.hits() - before == result.requests, f"{name} counts only the hits as hits")
    return result

"""What recording costs a hit, and how far `servecore simulate` is from a real cache.

Each real trace goes through a cache that is being recorded, with a `max_size` that holds about a
quarter of the requests. The trace is then simulated at each default size and under each policy,
and compared with a replay of every request. The table shows the largest difference in hit rate.
"""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

import servecore as sc
from bench.cache import contenders
from bench.cache.traces import Trace, load_traces, misses_in
from bench.harness.table import KIB, Row, Timing, overhead
from bench.harness.timing import Round, interleave
from bench.harness.workloads import random_workload
from servecore._core import POLICIES
from servecore.cache.trace.format import RECORD, read_trace
from servecore.cache.trace.simulation import Simulation

HITS = 20_000  # in a round, which then spans several polls by the recorder's thread


def measure() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        yield recorded_hit(Path(folder, "trace"))
        for trace in load_traces():
            yield worst_error(trace, Path(folder, "trace"))


def recorded_hit(path: Path) -> Row:
    workload = random_workload(KIB, KIB)
    snippet = contenders.ours(workload)
    timer = snippet.timer(workload.requests)

    def round_of(is_recorded: bool) -> Round:
        def run() -> float:
            with snippet.names["cache"].record(path) if is_recorded else contextlib.nullcontext():
                return timer.timeit(HITS) / (HITS * len(workload.requests))

        return run

    medians = interleave({each: round_of(each) for each in (False, True)}, 151)
    return overhead("hit, 1 KiB, recorded", medians[True], Timing("not recorded", medians[False]))


def worst_error(trace: Trace, path: Path) -> Row:
    cache = sc.Cache(max(trace.share_of_bytes(0.1), 64 << 20))
    with cache.record(path, max_size=len(trace.ids) * RECORD.itemsize * 3 // 10):
        misses_in(cache, trace)
    with path.open("rb") as file:
        recorded = read_trace(file)
    simulation = Simulation(recorded)
    requests = trace.ids[: recorded.totals.requests + recorded.totals.lost]
    covered = Trace(trace.name, requests, trace.sizes, trace.has_sizes)

    def error(size: int, policy: str) -> float:
        real = 1 - len(misses_in(sc.Cache(size, policy=policy), covered)) / len(requests)
        return 100 * abs(simulation.run(size, policy).hit_rate - real)

    worst = max(error(size, policy) for size in simulation.default_sizes() for policy in POLICIES)
    ours = f"1 key in {2**recorded.sample_shift}, {len(requests):,} requests"
    label = f"simulated hit rate, {trace.name}"
    return Row(label, ours, "a real cache", f"{worst:.2f} points off", "<= 2", worst <= 2)

"""Plots the latency of a copying hit against its size, measured as in the `hits` benchmark.

The lines lie close together on a log scale, so a second panel shows each relative to servecore.
"""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.cache import contenders
from bench.cache.contenders import OURS
from bench.harness.table import MIB, byte_size
from bench.harness.timing import Round, interleave
from bench.harness.workloads import random_workload

SIZES = [4 * MIB // 4**step for step in reversed(range(8))]
FLOOR = "XXH3 + ndarray.copy alone"
STYLES = {OURS: "ko-", "cachebox": "C0s-", "lru-dict": "C1^-", "moka-py": "C2d-", FLOOR: "C7--"}


def draw(path: Path) -> None:
    lines = latencies()
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    for name, style in STYLES.items():
        absolute.plot(SIZES, np.multiply(lines[name], 1e6), style, label=name)
        relative.plot(SIZES, np.divide(lines[name], lines[OURS]), style)
    absolute.set(title="A copying hit, key included", ylabel="median latency, µs", yscale="log")
    absolute.yaxis.set_major_formatter("{x:g}")
    absolute.legend()
    relative.set(title=f"Relative to {OURS}", ylabel="times as long", ylim=(0, None))
    for axes in absolute, relative:
        axes.set(xscale="log", xlabel="size of the request, and of the response")
        axes.set_xticks(SIZES, [byte_size(size) for size in SIZES])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.savefig(path, dpi=120)


def latencies() -> dict[str, list[float]]:
    """Returns each line's seconds at each size. Sizes are interleaved too, to cancel drift."""
    rounds: dict[tuple[str, int], Round] = {}
    for size in SIZES:
        workload = random_workload(size, size)
        floors = contenders.floors(workload)
        snippets = {OURS: contenders.ours(workload)} | contenders.peers(workload) | floors
        rounds |= {(name, size): each.round(workload.requests) for name, each in snippets.items()}
    medians = interleave(rounds)
    medians |= {(FLOOR, size): min(medians[name, size] for name in floors) for size in SIZES}
    return {name: [medians[name, size] for size in SIZES] for name in STYLES}

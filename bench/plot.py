"""Draws the latency of a copying hit against its size, measured as in `hits`.

The lines lie close together on a log scale, so a second panel shows each as a multiple of ours.
"""

from pathlib import Path

from matplotlib.figure import Figure

from bench import contenders
from bench.contenders import OURS
from bench.harness import fastest, race
from bench.table import MIB, byte_size
from bench.workloads import random_workload

SIZES = [4 * MIB // 4**step for step in reversed(range(8))]
FLOOR = "XXH3 + ndarray.copy alone"
STYLES = {OURS: "ko-", "cachebox": "C0s-", "lru-dict": "C1^-", "moka-py": "C2d-", FLOOR: "C7--"}


def draw(path: Path) -> None:
    points = [latencies(size) for size in SIZES]
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    absolute, relative = figure.subplots(1, 2)
    for name, style in STYLES.items():
        absolute.plot(SIZES, [point[name] * 1e6 for point in points], style, label=name)
        relative.plot(SIZES, [point[name] / point[OURS] for point in points], style)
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


def latencies(size: int) -> dict[str, float]:
    workload = random_workload(size, size)
    floors = contenders.floors(workload)
    snippets = {OURS: contenders.ours(workload)} | contenders.peers(workload) | floors
    medians = race(snippets, workload.requests)
    return medians | {FLOOR: fastest(medians, floors).seconds}

"""Plots the results of `throughput`: for each traffic, requests a second above p50 and p99."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from bench.harness.table import Row
from bench.serving.batching import wrk
from bench.serving.batching.contenders import OURS, PEERS
from bench.serving.batching.throughput import Comparison

COLOURS = {OURS.name: "k"} | {peer.name: f"C{index}" for index, peer in enumerate(PEERS)}


def draw(path: Path, rows: Iterable[Row]) -> None:
    panels: dict[str, dict[str, wrk.Result]] = {}
    for row in rows:
        if isinstance(row, Comparison):
            panels.setdefault(row.measure, {}).update(row.results)
    if not panels:
        raise SystemExit(f"cannot draw {path}: no throughput was measured")

    figure = Figure(figsize=(4 * len(panels), 6), layout="constrained")
    figure.suptitle(f"{wrk.CONNECTIONS} connections")
    columns = figure.subplots(2, len(panels), squeeze=False).T
    for (rates, latencies), (title, results) in zip(columns, panels.items(), strict=True):
        names = [name for name in COLOURS if name in results]
        colours, x = [COLOURS[name] for name in names], np.arange(len(names))
        bars = rates.bar(x, [results[name].per_second for name in names], color=colours)
        rates.bar_label(bars, fmt="{:,.0f}")
        rates.set_title(title, fontsize="medium")
        rates.set_ylabel("requests a second")
        for figure_name, offset, alpha in ("p50", -0.2, 1), ("p99", 0.2, 0.4):
            heights = [getattr(results[name], figure_name) * 1e3 for name in names]
            bars = latencies.bar(x + offset, heights, 0.4, color=colours, alpha=alpha)
            latencies.bar_label(bars, fmt=milliseconds, fontsize="x-small")
        latencies.set_ylabel("p50 (dark) and p99 (light), ms")
        for axes in rates, latencies:
            axes.set_xticks(x, names)
            axes.margins(y=0.1)
    figure.savefig(path, dpi=120)


def milliseconds(value: float) -> str:
    return f"{value:,.{0 if value >= 100 else 1}f}"

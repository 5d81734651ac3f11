"""`servecore simulate`: what caches of other sizes would have done with the same requests."""

import argparse
import dataclasses
import io
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

from servecore._core import POLICIES
from servecore.cache.size import format_size, parse_size
from servecore.cache.trace.format import MAGIC, Trace, read_trace
from servecore.cache.trace.request_log import read_log
from servecore.cache.trace.sampler import DEFAULT_MAX_SIZE
from servecore.cache.trace.simulation import Outcome, Simulation, enough_size
from servecore.cli.table import print_table
from servecore.extras import require

_MAX_THREADS = 4  # each has a store of up to 256 MiB
_BAR_WIDTH = 30

Report = dict[str, Any]


def add_to(commands: Any) -> None:
    about = "replay a trace or a log of requests at a range of cache sizes"
    parser = commands.add_parser("simulate", help=about, description=about)
    parser.set_defaults(run=_run)
    parser.add_argument(
        "file", metavar="FILE", help="a recorded trace, or a log with one request on each line"
    )
    parser.add_argument("--response-size", metavar="SIZE", help="of each response, for a log")
    parser.add_argument("--sizes", metavar="LIST", help="the sizes to try, such as 512MiB,2GiB")
    parser.add_argument("--plot", metavar="IMAGE", help="also draw the figures, as PNG, SVG or PDF")
    parser.add_argument("--json", action="store_true", help="print JSON")


def _run(args: argparse.Namespace) -> int:
    figure = require("matplotlib.figure", extra="plot").Figure((10, 4)) if args.plot else None
    sizes = args.sizes and sorted({parse_size(size, "--sizes") for size in args.sizes.split(",")})
    trace = _read(args.file, args.response_size)
    simulation = Simulation(trace)
    sizes = sizes or simulation.default_sizes()
    if not sizes or sizes[0] < simulation.min_size:
        raise ValueError(
            f"only one key in {2**trace.sample_shift} is in the sample, which is too few to "
            f"simulate a cache under {format_size(simulation.min_size)}"
        )
    report = _report(trace, simulation, sizes, _replay_all(simulation, sizes))
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)
    if figure is not None:
        _draw(report, figure)
        figure.savefig(args.plot)
    return 0


def _read(path: str, response_size: str | None) -> Trace:
    with open(path, "rb") as file:
        if not (start := file.peek(len(MAGIC))):
            raise ValueError(f"{path} is empty. A trace is written when its recording ends.")
        if start.startswith(MAGIC):
            if response_size is not None:
                raise ValueError("--response-size is for a log; a trace has its responses' sizes")
            return read_trace(file)
        if response_size is None:
            raise ValueError(
                f"{path} is not a trace. To read it as a log with one request on each line, give "
                "--response-size, such as 1536 for an embedding of 384 floats."
            )
        size = parse_size(response_size, "--response-size", least=0, most=1 << 30)
        with io.TextIOWrapper(file, "utf-8-sig", "surrogateescape") as lines:
            return read_log(lines, size, parse_size(DEFAULT_MAX_SIZE))


def _replay_all(simulation: Simulation, sizes: list[int]) -> dict[tuple[int, str], Outcome]:
    pool = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MAX_THREADS))
    try:
        runs = {(s, p): pool.submit(simulation.run, s, p) for s in sizes for p in POLICIES}
        for done, _ in enumerate(as_completed(runs.values()), 1):
            _show_progress(done, len(runs))
        return {case: run.result() for case, run in runs.items()}
    finally:
        pool.shutdown(cancel_futures=True)


def _show_progress(done: int, total: int) -> None:
    if sys.stderr.isatty():
        bar = f"[{'#' * (_BAR_WIDTH * done // total):<{_BAR_WIDTH}}] {done}/{total} replays"
        print(bar if done < total else " " * len(bar), end="\r", file=sys.stderr, flush=True)


def _report(
    trace: Trace, simulation: Simulation, sizes: list[int], outcomes: dict[tuple[int, str], Outcome]
) -> Report:
    def enough(policy: str) -> int | None:
        saved = [outcomes[size, policy].compute_saved for size in sizes]
        return enough_size(sizes, saved, simulation.best.compute_saved)

    return {
        "requests": trace.totals.requests,
        "lost_requests": trace.totals.lost,
        "sample_rate": 0.5**trace.sample_shift,
        "keys": simulation.keys,
        "working_set": simulation.working_set,
        "recorded_size": trace.cache_size or None,
        "unlimited": dataclasses.asdict(simulation.best),
        "enough": {policy: enough(policy) for policy in POLICIES},
        "sizes": [
            {"size": size} | {p: dataclasses.asdict(outcomes[size, p]) for p in POLICIES}
            for size in sizes
        ],
    }


def _print(report: Report) -> None:
    rate, best = report["sample_rate"], report["unlimited"]
    sampled = "" if rate == 1 else f", estimated from one key in {1 / rate:.0f}"
    print(
        f"{report['requests']:,} requests for {report['keys']:,} keys, which take "
        f"{format_size(report['working_set'])}{sampled}."
    )
    if lost := report["lost_requests"]:
        print(f"Another {lost:,} came too fast to be recorded.")
    print(
        f"A key's first request misses, so no cache hits over {best['hit_rate']:.1%}, or saves "
        f"over {best['compute_saved']:.1%} of the compute.\n"
    )
    rows = [["size", *(f"{p} {what}" for p in POLICIES for what in ("hits", "saves")), ""]]
    for row in report["sizes"]:
        notes = ["recorded at this size"] if row["size"] == report["recorded_size"] else []
        if policies := [p for p in POLICIES if report["enough"][p] == row["size"]]:
            notes.append(f"more memory stops paying for {' and '.join(policies)}")
        figures = [f"{figure:.1%}" for policy in POLICIES for figure in row[policy].values()]
        rows.append([format_size(row["size"]), *figures, "; ".join(notes)])
    print_table(rows, left=len(rows[0]) - 1)


def _draw(report: Report, figure: Any) -> None:
    sizes = [row["size"] for row in report["sizes"]]
    for axes, measure in zip(figure.subplots(1, 2), ("hit_rate", "compute_saved"), strict=True):
        for policy in POLICIES:
            percents = [100 * row[policy][measure] for row in report["sizes"]]
            (line,) = axes.plot(sizes, percents, marker=".", label=policy)
            if enough := report["enough"][policy]:
                axes.axvline(enough, color=line.get_color(), linestyle=":")
        axes.axhline(100 * report["unlimited"][measure], color="gray", ls="--", label="no limit")
        axes.set_xscale("log", base=2)
        axes.set_xticks(sizes, map(format_size, sizes), rotation=45, ha="right")
        axes.set(xlabel="cache size", ylabel=f"{measure.replace('_', ' ')}, %", ylim=(0, None))
        axes.grid(alpha=0.3)
        axes.legend()
    figure.suptitle("More memory stops paying at the dotted lines")
    figure.tight_layout()

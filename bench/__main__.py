"""Measures servecore and comparable libraries, and prints one table.

A missed target is marked in the table. A wrong answer from any library stops the run.
"""

import argparse
import importlib
import sys
from pathlib import Path

from bench.harness.table import Row, render

# Each benchmark's name and module. A module is imported only when its benchmark runs, so one
# benchmark does not need another's dependencies.
BENCHMARKS = {
    "hits": "cache.hits",
    "torch_hits": "cache.torch_hits",
    "threads": "cache.threads",
    "free_threads": "cache.free_threads",
    "shared": "cache.shared",
    "stalls": "cache.stalls",
    "remote": "cache.remote",
    "disk": "cache.disk",
    "scale": "cache.scale",
    "large_put": "cache.large_put",
    "hit_rate": "cache.hit_rate",
    "eviction": "cache.eviction",
    "sampling": "cache.sampling",
    "memory": "cache.memory",
    "row_hits": "cache.row_hits",
    "depends_on": "cache.depends_on",
    "frame_hits": "cache.frame_hits",
    "real_model": "cache.real_model",
    "wrapped_model": "cache.wrapped_model",
    "repository": "serving.repository",
    "http": "serving.http",
    "rpc": "training.rpc",
    "federated": "training.federated",
    "ps": "training.ps",
    "gpu": "gpu",
}
DEFAULT = [name for name in BENCHMARKS if name != "gpu"]  # most machines have no GPU


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    known = ", ".join(BENCHMARKS)
    choices = f"any of {known} (default: all but gpu)"
    parser.add_argument("names", nargs="*", metavar="NAME", help=choices)
    parser.add_argument("--plot", type=Path, metavar="PNG", help="also draw hit latency by size")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in BENCHMARKS]:
        parser.error(f"no benchmark named {unknown[0]}; choose from {known}")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"cannot write {args.plot}: {args.plot.parent} is not a directory")

    rows: list[Row] = []
    try:
        for name in args.names or DEFAULT:
            print(f"measuring {name}", file=sys.stderr)
            rows.extend(importlib.import_module(f"bench.{BENCHMARKS[name]}").measure())
    finally:  # If a benchmark fails, the earlier results are still printed.
        if rows:
            print(render(rows))
    if args.plot:
        print(f"drawing {args.plot}", file=sys.stderr)
        importlib.import_module("bench.cache.plot").draw(args.plot)


if __name__ == "__main__":
    main()

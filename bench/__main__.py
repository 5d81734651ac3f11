"""Measures servecore beside its peers and prints one table.

A missed target is marked in the table. A contender that answers wrongly stops the run.
"""

import argparse
import importlib
import sys
from pathlib import Path

from bench.table import Row, render

# Imported only when asked for, so that one question does not need another's dependencies.
QUESTIONS = (
    "hits",
    "torch_hits",
    "threads",
    "shared",
    "remote",
    "scale",
    "large_put",
    "hit_rate",
    "memory",
    "row_hits",
    "real_model",
    "repository",
    "http",
    "rpc",
    "federated",
    "ps",
)
ON_REQUEST = ("gpu",)  # needs hardware that most machines lack


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    known = (*QUESTIONS, *ON_REQUEST)
    choices = f"any of {', '.join(known)} (default: all but {', '.join(ON_REQUEST)})"
    parser.add_argument("names", nargs="*", metavar="NAME", help=choices)
    parser.add_argument("--plot", type=Path, metavar="PNG", help="also draw hit latency by size")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in known]:
        parser.error(f"no question named {unknown[0]}; choose from {', '.join(known)}")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"cannot write {args.plot}: {args.plot.parent} is not a directory")

    rows: list[Row] = []
    try:
        for name in args.names or QUESTIONS:
            print(f"measuring {name}", file=sys.stderr)
            rows.extend(importlib.import_module(f"bench.{name}").measure())
    finally:  # A question that fails does not cost the answers before it.
        if rows:
            print(render(rows))
    if args.plot:
        print(f"drawing {args.plot}", file=sys.stderr)
        importlib.import_module("bench.plot").draw(args.plot)


if __name__ == "__main__":
    main()

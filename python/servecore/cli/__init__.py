"""The `servecore` command. Each subcommand imports its dependencies only when it runs."""

import argparse
import sys
from collections.abc import Sequence

import servecore
from servecore.cli import cache, keygen, ps, serve, simulate


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="servecore")
    parser.add_argument("--version", action="version", version=servecore.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for subcommand in (serve, cache, simulate, ps, keygen):
        subcommand.add_to(commands)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except (servecore.Error, OSError, ValueError, ModuleNotFoundError) as error:
        print(f"servecore: {error}", file=sys.stderr)
        return 1

"""`servecore ps`, which runs one shard of a parameter server."""

import argparse
import contextlib
import signal
from typing import Any


def add_to(commands: Any) -> None:
    about = "run one shard of a parameter server, and print its address"
    parser = commands.add_parser("ps", help=about, description=about, allow_abbrev=False)
    parser.set_defaults(run=_run)
    add = parser.add_argument
    add("--address", default="tcp://127.0.0.1:0", help="where to listen (default: %(default)s)")
    add(
        "--trainers", type=int, required=True, metavar="N", help="the number of trainers in the job"
    )
    add(
        "--mode",
        choices=("sync", "async"),
        default="sync",
        help="apply gradients at each step, or as they arrive (default: %(default)s)",
    )
    add("--checkpoints", metavar="DIR", help="a folder that all the shards share")
    add(
        "--on-lost",
        choices=("fail", "drop"),
        default="fail",
        help="when a trainer dies, fail the step or go on without it (default: %(default)s)",
    )
    add("--keys", metavar="FILE", help="this shard's .key file, from servecore keygen")
    add("--allowed", action="append", metavar="FILE", help="public keys of clients; repeatable")
    add("--insecure", action="store_true", help="let other hosts connect without keys")
    add(
        "--peer-timeout",
        type=float,
        default=10,
        metavar="SECONDS",
        help="how long a client may be silent before it is lost (default: %(default)s)",
    )


def _run(args: argparse.Namespace) -> int:
    from servecore import ps

    options = {name: value for name, value in vars(args).items() if name != "run"}
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with contextlib.suppress(KeyboardInterrupt), ps.Server(**options) as shard:
        print(shard.address, flush=True)
        shard.wait()
    return 0

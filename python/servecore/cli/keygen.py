"""`servecore keygen`: writes a CURVE key pair for RPC."""

import argparse
import os
from typing import Any


def add_to(commands: Any) -> None:
    about = "make a key pair for RPC: NAME.key to keep, and NAME.pub to hand out"
    parser = commands.add_parser("keygen", help=about, description=about)
    parser.add_argument("name", metavar="NAME")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    from servecore.rpc import Keys

    secret, public = f"{args.name}.key", f"{args.name}.pub"
    for path in (secret, public):
        if os.path.lexists(path):
            raise FileExistsError(f"{path} exists already")
    keys = Keys.generate()
    keys.save(secret)
    with open(public, "x") as file:
        print(keys.public, file=file)
    print(keys.public)
    return 0

"""Flower on loopback. Its pins clash with our test dependencies, so it has a venv of its own."""

import contextlib
import json
import os
import select
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench.harness import require
from bench.processes import HOST, free_port, make_venv

REQUIREMENT = "flwr==1.42.0"
HOME = Path(__file__).resolve().parents[1] / "build" / "flower"
WAIT_SECONDS = 300

_PYTHON = str(HOME / "bin" / "python")
# Flower copies the weights many times. A malloc that keeps its pages spares it their faults.
_HOARDING = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
}
_STAMP = f"{REQUIREMENT} {sys.version_info.major}.{sys.version_info.minor}"


class FlowerUnavailableError(Exception):
    """Flower cannot be installed here."""


def install() -> None:
    done = HOME / "installed"
    if done.is_file() and done.read_text() == _STAMP:
        return
    try:
        make_venv(HOME, REQUIREMENT)
    except (OSError, subprocess.SubprocessError) as error:
        raise FlowerUnavailableError(f"{REQUIREMENT} could not be installed") from error
    done.write_text(_STAMP)


@contextlib.contextmanager
def federation(
    clients: int, tensors: int, elements: int, *, hoard: bool
) -> Iterator[Callable[[int], Any]]:
    """Lends a function from a number of rounds to the seconds of one, and each tensor's head."""
    address = f"{HOST}:{free_port()}"
    # gRPC would dial a proxy that the environment names.
    environment = {name: text for name, text in os.environ.items() if "proxy" not in name.lower()}
    environment |= _HOARDING if hoard else {}
    with contextlib.ExitStack() as stack:

        def start(role: str, *numbers: int) -> subprocess.Popen[str]:
            script = str(Path(__file__).with_name("flower_peer.py"))
            command = [_PYTHON, "-I", script, role, address, *map(str, numbers)]
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def answer() -> str:
            assert server.stdout
            is_ready = select.select([server.stdout], [], [], WAIT_SECONDS)[0]
            line = server.stdout.readline() if is_ready else ""
            require(line, "Flower's server answers")
            return line

        def ask(rounds: int) -> Any:
            print(rounds, file=server.stdin, flush=True)
            return json.loads(answer())

        server = start("server", clients, tensors, elements)
        answer()
        for index in range(clients):
            start("client", index)
        ask(1)  # waits for the clients to start
        yield ask

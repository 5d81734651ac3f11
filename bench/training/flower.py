"""Runs Flower on loopback, in a separate venv, because its pins conflict with this project's."""

import contextlib
import json
import os
import select
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from bench.harness import venvs
from bench.harness.processes import HOST, free_port
from bench.harness.timing import require

REQUIREMENT = "flwr==1.42.0"
HOME = venvs.BUILD / "flower"
WAIT_SECONDS = 300

_PYTHON = str(HOME / "bin" / "python")
# Flower copies the weights many times. These settings make malloc keep freed pages, so that the
# copies cause fewer page faults.
_TUNED_MALLOC = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(4 << 30),
}


def install() -> None:
    """Raises PeerUnavailableError."""
    venvs.install(HOME, REQUIREMENT)


@contextlib.contextmanager
def federation(
    clients: int, tensors: int, elements: int, *, tuned_malloc: bool
) -> Iterator[Callable[[int], Any]]:
    """Starts a server and its clients, and yields a function that runs a given number of rounds.

    The function returns the seconds per round, and the first element of each averaged tensor.
    """
    address = f"{HOST}:{free_port()}"
    # gRPC would otherwise connect through any proxy that the environment names.
    environment = {name: text for name, text in os.environ.items() if "proxy" not in name.lower()}
    environment |= _TUNED_MALLOC if tuned_malloc else {}
    with contextlib.ExitStack() as stack:

        def start(role: str, *numbers: int) -> subprocess.Popen[str]:
            script = str(Path(__file__).with_name("flower_process.py"))
            command = [_PYTHON, "-I", script, role, address, *map(str, numbers)]
            pipe = subprocess.PIPE
            process = subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def read_line() -> str:
            assert server.stdout
            is_ready = select.select([server.stdout], [], [], WAIT_SECONDS)[0]
            line = server.stdout.readline() if is_ready else ""
            require(line, "Flower's server answers")
            return line

        def ask(rounds: int) -> Any:
            print(rounds, file=server.stdin, flush=True)
            return json.loads(read_line())

        server = start("server", clients, tensors, elements)
        read_line()
        for index in range(clients):
            start("client", index)
        ask(1)  # waits for the clients to start
        yield ask

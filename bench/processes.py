"""Contenders that are several processes, and that are frozen while the others are timed.

Some peers poll when idle, which on a small machine would slow whoever's turn it is.
"""

import contextlib
import importlib
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import Any, TypeAlias

from bench.harness import Round, require

# Yields once it is ready, and then an answer to each question that it is sent.
Program: TypeAlias = Generator[Any, Any, None]

HOST = "127.0.0.1"
INSTALL_SECONDS = 900
PATIENCE = 3600.0  # for a peer that is frozen


class Process:
    def __init__(self, program: Callable[..., Program], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self.process = context.Process(target=_run, args=(theirs, program, args))
        self.process.start()
        theirs.close()

    def answer(self) -> Any:
        require(self._pipe.poll(600), "a contender answers")
        return self._pipe.recv()

    def ask(self, question: object) -> Any:
        self._pipe.send(question)
        return self.answer()


class Team(contextlib.ExitStack[None]):
    """The last process to be started takes the questions."""

    def __init__(self) -> None:
        super().__init__()
        self._members: list[Process] = []

    def start(self, program: Callable[..., Program], *args: Any) -> Process:
        self._members.append(member := Process(program, *args))
        self.callback(member.process.join)
        self.callback(member.process.kill)
        return member

    def signal(self, number: int) -> None:
        for member in self._members:
            os.kill(member.process.pid or 0, number)

    def round(self, question: object) -> Round:
        def run() -> float:
            with self.thawed():
                return float(self._members[-1].ask(question))

        return run

    @contextlib.contextmanager
    def thawed(self) -> Iterator[None]:
        self.signal(signal.SIGCONT)
        yield
        self.signal(signal.SIGSTOP)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return int(probe.getsockname()[1])


def make_venv(home: Path, requirement: str) -> None:
    """For a peer whose pins clash with ours. Raises OSError or SubprocessError."""
    print(f"installing {requirement} into {home}", file=sys.stderr)
    pip = [str(home / "bin" / "python"), "-m", "pip", "install", "--quiet", requirement]
    for command in ([sys.executable, "-m", "venv", str(home)], pip):
        subprocess.run(command, stdout=sys.stderr, check=True, timeout=INSTALL_SECONDS)


def seconds_each(operation: Callable[[], object], count: int) -> float:
    """Times `count` calls, after one that wakes the other end."""
    operation()
    start = time.perf_counter()
    for _ in range(count):
        operation()
    return (time.perf_counter() - start) / count


def join_torch_rpc(rank: int, world_size: int, store: str, *, tcp_only: bool) -> Any:
    """Returns torch.distributed.rpc, with this process named by its rank."""
    os.environ["TP_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch

    rpc = importlib.import_module("torch.distributed.rpc")
    warnings.filterwarnings("ignore", "You are using a Backend")  # about its own call
    torch.set_num_threads(1)
    channels: Any = {"_transports": ["uv"], "_channels": ["basic"]} if tcp_only else {}
    options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{store}", **channels)
    rpc.init_rpc(str(rank), rank=rank, world_size=world_size, rpc_backend_options=options)
    return rpc


def _run(pipe: Any, program: Callable[..., Program], args: tuple[Any, ...]) -> None:
    steps, question = program(*args), None
    with contextlib.suppress(EOFError):
        while True:
            pipe.send(steps.send(question))
            question = pipe.recv()
    os._exit(0)

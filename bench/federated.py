"""A federated round with no training, beside Flower: five client processes, all on loopback.

In a round every client gets the weights as arrays and sends them back, and the server averages
them. Each client writes its number at the head of each tensor, which shows that all were counted.
Neither side checkpoints. Ours also takes reports, checks for NaNs and sums in double precision.
"""

import contextlib
import signal
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Literal

import numpy as np

from bench import flower
from bench.harness import Round, fastest, interleave, require
from bench.processes import HOST, PATIENCE, Process, Program, Team
from bench.table import Row, duration, speed_up
from servecore import fl

CLIENTS = 5
TENSORS = 10  # of float32, all of one size
ROUNDS = {1: 10, 50: 1}  # in a sample, by megabytes
SAMPLES = {1: 21, 50: 7}
TARGET = 2
FLOWERS = {"Flower": False, "Flower, malloc tuned": True}

Transport = Literal["tcp", "auto"]


def take_part(address: str, index: int, transport: Transport) -> Program:
    def train(weights: list[Any], config: object) -> tuple[Any, int, dict[str, float]]:
        for tensor in weights:
            tensor[0] = index
        return weights, index + 1, {}

    options: Any = {"transport": transport, "timeout": PATIENCE, "peer_timeout": PATIENCE}
    fl.Client(address, client_id=str(index), **options).run(train)
    yield


def coordinate(elements: int) -> Program:
    """For each number that it is sent, times that many rounds after one more."""
    rng = np.random.default_rng(0)
    weights = [rng.random(elements, np.float32) for _ in range(TENSORS)]
    options: Any = {"clients": CLIENTS, "min_clients": CLIENTS, "peer_timeout": PATIENCE}
    with fl.Coordinator(f"tcp://{HOST}:0", weights, **options) as coordinator:
        times: list[float] = []
        rounds = yield coordinator.address
        while True:
            weights = coordinator.run(
                len(coordinator.history) + 1 + rounds,
                progress=lambda _: times.append(time.perf_counter()),
                finish=False,
            )
            seconds = (times[-1] - times[-1 - rounds]) / rounds
            rounds = yield seconds, [float(tensor[0]) for tensor in weights]


@contextlib.contextmanager
def federation(elements: int, transport: Transport) -> Iterator[Callable[[int], Any]]:
    def ask(team: Team, coordinator: Process, rounds: int) -> Any:
        with team.thawed():
            return coordinator.ask(rounds)

    with Team() as team:
        coordinator = team.start(coordinate, elements)
        address = coordinator.answer()
        for index in range(CLIENTS):
            team.start(take_part, address, index, transport)
        coordinator.ask(1)
        team.signal(signal.SIGSTOP)
        yield partial(ask, team, coordinator)


def checked(ask: Callable[[int], Any], rounds: int) -> Round:
    mean = np.average(range(CLIENTS), weights=range(1, CLIENTS + 1))

    def sample() -> float:
        seconds, heads = ask(rounds)
        require(np.allclose(heads, [mean] * TENSORS), "the round averages every client's update")
        return float(seconds)

    return sample


def measure() -> Iterator[Row]:
    try:
        flower.install()
        absence = ""
    except flower.FlowerUnavailableError as error:
        absence = str(error)
    for megabytes, rounds in ROUNDS.items():
        elements = megabytes * 1_000_000 // (4 * TENSORS)
        federations = {"TCP": federation(elements, "tcp"), "IPC": federation(elements, "auto")}
        if not absence:
            for name, hoard in FLOWERS.items():
                federations[name] = flower.federation(CLIENTS, TENSORS, elements, hoard=hoard)
        with contextlib.ExitStack() as stack:
            samplers = {
                name: checked(stack.enter_context(each), rounds)
                for name, each in federations.items()
            }
            medians = interleave(samplers, SAMPLES[megabytes])
        for name, target in (("TCP", TARGET), ("IPC", None)):
            what = f"federated round, {CLIENTS} clients, {megabytes} MB, {name}"
            if absence:
                yield Row(what, duration(medians[name]), absence, "-")
            else:
                yield speed_up(what, medians[name], fastest(medians, FLOWERS), at_least=target)

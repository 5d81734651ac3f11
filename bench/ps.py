"""A parameter server's lookups and memory, beside servers on torch.distributed.rpc and on Ray.

A turn pulls 4,096 Zipf ids from a million rows of 64 floats, and pushes an Adagrad update for them.
The peers index a ready array, with no hashing and no checks. Their clients drop repeated ids once
a turn, and Ray's does not wait for its push, since an actor keeps its calls in order.
"""

import contextlib
import itertools
import signal
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from bench.harness import fastest, interleave, require
from bench.processes import PATIENCE, Program, Team, join_torch_rpc, seconds_each
from bench.table import Row, speed_up
from servecore import ps

ROWS, DIM, BATCH, RATE, EPS = 1_000_000, 64, 4096, 0.05, 1e-10
TURNS, ROUNDS = 20, 41
Turn = Callable[[Any, Any], Any]  # takes ids and gradients, and returns the rows before the update


def _drive(turn: Turn, convert: Callable[[Any], Any] = lambda x: x) -> Program:
    rng = np.random.default_rng(0)
    odds, order = 1 / np.arange(1, ROWS + 1), rng.permutation(ROWS)
    batches = order[rng.choice(ROWS, (256, BATCH), p=odds / odds.sum())]
    gradients = rng.normal(size=(BATCH, DIM)).astype(np.float32)

    sums = np.zeros((ROWS, DIM), np.float32)
    np.add.at(sums, batches[0], gradients)
    before, after = (np.asarray(turn(convert(batches[0]), convert(gradients))) for _ in range(2))
    moved = -RATE * np.sign(sums[batches[0]])
    require(np.isclose(after - before, moved, atol=1e-4).mean() > 0.9999, "Adagrad was applied")

    ids, given = itertools.cycle(list(map(convert, batches))), convert(gradients)
    while True:
        yield seconds_each(lambda: turn(next(ids), given), TURNS)


def serve_ours(mode: Literal["sync", "async"]) -> Program:
    with ps.Server(mode=mode, peer_timeout=PATIENCE) as shard:
        yield shard.address


def _fill(trainer: ps.Client, table: ps.Table, start: int, stop: int) -> None:
    zeros = np.zeros((BATCH, DIM), np.float32)
    for first in range(start, stop, BATCH):
        table.push(ids := np.arange(first, min(stop, first + BATCH)), zeros[: len(ids)])
        trainer.step()


def drive_ours(address: str, mode: str, transport: Literal["auto", "tcp"]) -> Program:
    def turn(ids: Any, gradients: Any) -> Any:
        rows = table.pull(ids)
        table.push(ids, gradients)
        if mode == "sync":
            trainer.step()
        return rows

    with ps.Client(address, rank=0, transport=transport, peer_timeout=PATIENCE) as trainer:
        table = trainer.table("items", dim=DIM, optimizer=ps.Adagrad(RATE, eps=EPS))
        _fill(trainer, table, 0, ROWS)
        yield from _drive(turn)


class TorchTable:
    """PyTorch's row kernels beat NumPy's, so both peers use this."""

    def __init__(self) -> None:
        import torch

        torch.set_num_threads(1)
        self.weights, self.squares = torch.rand(ROWS, DIM), torch.zeros(ROWS, DIM).add_(0)

    def pull(self, ids: Any) -> Any:
        return self.weights.index_select(0, ids)

    def push(self, ids: Any, gradients: Any) -> None:
        squares = self.squares.index_select(0, ids).addcmul_(gradients, gradients)
        self.squares.index_copy_(0, ids, squares)
        scale = squares.sqrt_().add_(EPS)
        self.weights.index_copy_(0, ids, self.pull(ids).addcdiv_(gradients, scale, value=-RATE))


def _peer_turn(pull: Callable[[Any], Any], push: Callable[[Any, Any], object]) -> Turn:
    import torch

    def turn(ids: Any, gradients: Any) -> Any:
        distinct, places = map(torch.from_numpy, np.unique(ids.numpy(), return_inverse=True))
        rows = pull(distinct).index_select(0, places)
        push(distinct, torch.zeros(len(distinct), DIM).index_add_(0, places, gradients))
        return rows

    return turn


_served: list[TorchTable] = []


def torch_pull(ids: Any) -> Any:
    return _served[0].pull(ids)


def torch_push(ids: Any, gradients: Any) -> None:
    _served[0].push(ids, gradients)


def serve_torch(store: str, tcp_only: bool) -> Program:
    _served.append(TorchTable())
    join_torch_rpc(0, 2, store, tcp_only=tcp_only)
    yield


def drive_torch(store: str, tcp_only: bool) -> Program:
    import torch

    rpc = join_torch_rpc(1, 2, store, tcp_only=tcp_only)
    server = rpc.get_worker_info("0")
    turn = _peer_turn(
        lambda ids: rpc.rpc_sync(server, torch_pull, (ids,)),
        lambda *args: rpc.rpc_sync(server, torch_push, args),
    )
    yield from _drive(turn, torch.from_numpy)


def drive_ray() -> Program:
    import ray
    import torch
    from torch.utils.dlpack import from_dlpack

    from local_ray import local_ray

    class Actor:  # Ray moves NumPy arrays without pickling their data.
        def __init__(self) -> None:
            self.table = TorchTable()

        def pull(self, ids: Any) -> Any:
            return self.table.pull(from_dlpack(ids)).numpy()

        def push(self, ids: Any, gradients: Any) -> None:
            self.table.push(from_dlpack(ids), from_dlpack(gradients))

    torch.set_num_threads(1)
    with local_ray(cpus=1):
        actor: Any = ray.remote(Actor).remote()
        turn = _peer_turn(
            lambda ids: from_dlpack(ray.get(actor.pull.remote(ids.numpy()))),
            lambda ids, gradients: actor.push.remote(ids.numpy(), gradients.numpy()),
        )
        rounds = _drive(turn, torch.from_numpy)
        while True:
            seconds = next(rounds)
            ray.get(actor.pull.remote(np.arange(1)))  # so that no push runs in another's turn
            yield seconds


def _speed() -> Iterator[Row]:
    ours = {"async": ("async", "auto"), "async, TCP": ("async", "tcp"), "sync": ("sync", "auto")}
    torches = {"torch, TCP": True, "torch, default channels": False}
    with contextlib.ExitStack() as stack:
        teams = {name: stack.enter_context(Team()) for name in (*ours, *torches)}
        for name, team in teams.items():
            if name in ours:
                address = team.start(serve_ours, ours[name][0]).answer()
                team.start(drive_ours, address, *ours[name]).answer()
            else:
                store = f"{stack.enter_context(tempfile.TemporaryDirectory())}/store"
                team.start(serve_torch, store, torches[name])
                team.start(drive_torch, store, torches[name]).answer()
            team.signal(signal.SIGSTOP)
        ray_rounds = stack.enter_context(contextlib.closing(drive_ray()))
        rounds = {name: team.round(None) for name, team in teams.items()}
        medians = interleave(rounds | {"Ray actor": lambda: next(ray_rounds)}, ROUNDS)
    for name in ours:
        what = f"pull and push 4,096 ids, {name} ({BATCH / medians[name] / 1e6:.1f}M rows/s)"
        yield speed_up(what, medians[name], fastest(medians, torches), at_least=3)
        yield speed_up(what, medians[name], fastest(medians, ["Ray actor"]), at_least=2)


def _memory(optimizer: ps.SGD | ps.Adagrad, parts: int) -> Iterator[Row]:
    def resident(field: str) -> int:
        status = Path(f"/proc/{shard.process.pid}/status").read_text()
        return 1024 * int(status.partition(f"{field}:")[2].split()[0])

    with Team() as team:
        shard, filled = team.start(serve_ours, "async"), 0
        with ps.Client(shard.answer(), rank=0) as trainer:
            table = trainer.table("items", dim=DIM, optimizer=optimizer)
            empty, needed = resident("VmRSS"), 4 * DIM * parts
            for rows in (ROWS, 10 * ROWS):
                _fill(trainer, table, filled, filled := rows)
                each = (resident("VmHWM") - empty) / rows
                yield Row(
                    f"peak memory a row, {type(optimizer).__name__}, {rows:,} rows",
                    f"{each:.0f} B",
                    f"{needed} B (weights and state)",
                    f"{each / needed:.2f}x as much",
                    "<= 1.25x",
                    each <= 1.25 * needed,
                )


def measure() -> Iterator[Row]:
    yield from _speed()
    yield from _memory(ps.SGD(RATE), 1)
    yield from _memory(ps.Adagrad(RATE), 2)

"""The client: a trainer, or an evaluator that only reads."""

import contextlib
import hashlib
import math
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self, TypeVar

from servecore import artifacts, rpc
from servecore.errors import InvalidRequest
from servecore.ps import arrays, specs
from servecore.ps import messages as m
from servecore.ps.client import snapshot
from servecore.ps.client.remote_variables import Dense, Table
from servecore.ps.client.shards import Shards
from servecore.ps.client.trainer import Trainer
from servecore.ps.optimizers import Optimizer
from servecore.ps.settings import integer
from servecore.ps.specs import DenseSpec, TableSpec
from servecore.rpc import checks, context
from servecore.rpc.transport import wire
from servecore.rpc.transport.futures import in_background
from servecore.rpc.transport.keys import PublicKeys, StrPath

_Spec = TypeVar("_Spec", DenseSpec, TableSpec)


class Client:
    """Waits for the shards, which every client must list in one order, and joins the job.

    `rank` may come from torchrun or Slurm. With none, or with `evaluator=True`, it only reads.
    """

    def __init__(
        self,
        servers: Sequence[str] | str,
        *,
        rank: int | None = None,
        evaluator: bool = False,
        takeover: bool = False,
        keys: rpc.Keys | StrPath | None = None,
        server_key: PublicKeys | None = None,
        transport: Literal["auto", "tcp"] = "auto",
        timeout: float = 300.0,
        peer_timeout: float = 10.0,
    ) -> None:
        if evaluator and rank is not None:
            raise InvalidRequest("an evaluator has no rank")
        rank = None if evaluator else context.find_rank(rank, 1)[0]
        self._rank = (
            None
            if rank is None
            else integer("rank", rank, lowest=0, highest=context.MAX_WORLD_SIZE - 1)
        )
        self._offers: list[Future[None]] = []
        self._shards = Shards(
            servers,
            self._rank,
            checks.seconds("timeout", timeout),
            takeover=takeover,
            keys=keys,
            server_key=server_key,
            transport=transport,
            peer_timeout=peer_timeout,
        )
        try:
            self._trainer = Trainer(self._shards, self._rank)
        except BaseException:
            self._shards.client.close()
            raise

    @property
    def rank(self) -> int | None:
        return self._rank

    @property
    def trainers(self) -> int:
        return self._shards.trainers

    @property
    def global_step(self) -> int:
        """How many steps the job has taken, as far as this trainer has heard."""
        return self._trainer.global_step()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        self._shards.client.__exit__(error_type, error, traceback)
        self._trainer.close()

    def close(self) -> None:
        """Leave the job, which goes on without this trainer."""
        self.__exit__(None, None, None)

    def dense(self, name: str, *, init: Any = None, optimizer: Optimizer | None = None) -> Dense:
        """Declare a dense tensor, or with its name alone, find one that is declared."""
        if init is None and optimizer is None:
            return Dense(self._trainer, self._find(name, DenseSpec))
        if init is None or optimizer is None:
            raise InvalidRequest(f"to declare {name!r}, give both init= and optimizer=")
        values = arrays.as_array(init, f"the init of {name!r}")
        spec = DenseSpec(name, optimizer, values.shape, str(values.dtype))
        arrays.check_finite(flat := values.reshape(-1), f"the init of {name!r}")
        digest, count = hashlib.sha256(flat.data).hexdigest(), len(self._shards.all)
        self._shards.ask_in_turn(lambda i: m.Declare(spec, digest, flat[spec.piece(i, count)]))
        return Dense(self._trainer, spec)

    def table(
        self,
        name: str,
        *,
        dim: int | None = None,
        optimizer: Optimizer | None = None,
        seed: int | None = None,
        scale: float | None = None,
    ) -> Table:
        """Declare an embedding table, or with its name alone, find one that is declared.

        A new row is uniform within `scale` of zero, by default 1 / sqrt(dim). It depends only on
        its id and `seed`, which by default comes from the name.
        """
        if all(setting is None for setting in (dim, optimizer, seed, scale)):
            return Table(self._trainer, self._find(name, TableSpec))
        if dim is None or optimizer is None:
            raise InvalidRequest(f"to declare {name!r}, give both dim= and optimizer=")
        specs.check_name(name)
        seed = specs.name_hash(name) if seed is None else seed
        scale = 1 / math.sqrt(integer("dim", dim)) if scale is None else scale
        spec = TableSpec(name, optimizer, dim, seed, scale)
        self._shards.ask_in_turn(lambda _: m.Declare(spec, "", None))
        return Table(self._trainer, spec)

    def step(self, *, timeout: float | None = None) -> int:
        """End this trainer's step, and return the global step.

        In sync mode, wait for the others and apply the mean of the gradients. If this raises, the
        gradients are not kept for the next step. In async mode, only count the step.
        """
        return self._trainer.step(self._seconds(timeout))

    def barrier(self, *, timeout: float | None = None) -> None:
        """Wait for every trainer that is left. Steps go on without this one meanwhile."""
        self._trainer.meet(m.Barrier(), self._seconds(timeout))

    def complete(self) -> None:
        """Leave the quorum, so that the others go on. This client can still read and publish."""
        self._trainer.complete()

    def shutdown(self) -> None:
        """End every shard that is alive, waking all that wait on them, and close this client."""
        caller = self._shards.caller
        for future in [caller.submit(m.Shutdown(), shard) for shard in self._shards.all]:
            with contextlib.suppress(rpc.PeerLost):
                caller.result(future)
        self.close()

    def checkpoint(self, name: str, *, timeout: float | None = None) -> int:
        """Save the variables and their optimizers, and return the step. Every trainer calls it."""
        artifacts.check_name(name)
        shards, seconds = self._shards, self._seconds(timeout)

        def save(verdict: m.Verdict) -> None:
            stage = shards.ask_leader(m.BeginCheckpoint(verdict.task), seconds)
            saved = shards.ask_each({i: m.Save(shards.news(i), stage) for i in shards.all}, seconds)
            shards.ask_leader(
                m.CommitCheckpoint(verdict.task, stage, name, verdict.decision.step, saved), seconds
            )

        return self._trainer.meet(m.Checkpoint(name), seconds, save)

    def restore(self, name: str | None = None, *, timeout: float | None = None) -> int:
        """Load a checkpoint, by default the latest, and return its step. Every trainer calls it."""
        if name is not None:
            artifacts.check_name(name)
        shards, seconds = self._shards, self._seconds(timeout)

        def load(verdict: m.Verdict) -> int:
            found = shards.ask_leader(m.VerifyCheckpoint(name), seconds)
            asks = {i: m.Load(shards.news(i), verdict.task, *found) for i in shards.all}
            return shards.ask_each(asks, seconds)[m.LEADER]

        return self._trainer.meet(m.Restore(name), seconds, load)

    def checkpoints(self) -> list[str]:
        """Return the checkpoints' names, oldest first."""
        return self._shards.ask_leader(m.ListCheckpoints())

    def publish(
        self,
        repository: StrPath,
        name: str,
        *,
        files: Mapping[str, StrPath | bytes] | None = None,
        config: StrPath | None = None,
        keep: int | None = None,
        timeout: float | None = None,
    ) -> int:
        """Write the weights as a model's next version on this host, and return its number.

        One client calls it. `files` and `keep` are as for `servecore.publish`, and `config` is the
        text of a config.pbtxt or a Path to one.
        """
        write = partial(snapshot.write_weights, self._shards, self._seconds(timeout))
        publisher = artifacts.Publisher(repository, name, files=files, config=config, keep=keep)
        return publisher.publish(write)

    def offer(self, name: str, value: Any, *, timeout: float | None = None) -> Future[None]:
        """Offer a copy of any tree to the other trainers. The future ends when each has read it."""
        specs.check_name(name)
        seconds, payload = self._seconds(timeout), self._packed(value)
        self._offers = [future for future in self._offers if not future.done()]
        if len(self._offers) >= m.MAX_OFFERS:
            raise rpc.Busy(f"{m.MAX_OFFERS} offers of this trainer are waiting to be read")
        offered = self._shards.start_waiting(m.Offer(name, payload, seconds), seconds)
        future = in_background(partial(self._shards.finish_waiting, offered), "servecore-ps")
        self._offers.append(future)
        return future

    def read(self, name: str, *, rank: int, timeout: float | None = None) -> Any:
        """Return what another trainer offers, waiting for it if need be."""
        specs.check_name(name)
        self._trainer.check_training()
        rank, seconds = (
            integer("rank", rank, lowest=0, highest=self.trainers - 1),
            self._seconds(timeout),
        )
        if rank == self._rank:
            raise InvalidRequest("a trainer reads the offers of its peers, and not its own")
        return wire.unpack(self._shards.wait_for(m.Read(name, rank, seconds), seconds))

    def all_gather(self, value: Any, *, timeout: float | None = None) -> list[Any]:
        """Return every trainer's value by rank, with None for those that have left."""
        seconds = self._seconds(timeout)
        found = self._shards.wait_for(m.Gather(self._packed(value), seconds), seconds)
        values = {
            rank: wire.unpack(payload) for rank, payload in found.items() if rank != self._rank
        }
        return [value if rank == self._rank else values.get(rank) for rank in range(self.trainers)]

    def _packed(self, value: Any) -> wire.Received:
        """The leader passes this on unread, so it need not know the value's classes."""
        self._trainer.check_training()
        return wire.hand_over(wire.pack(value, "value"))

    def _find(self, name: str, kind: type[_Spec]) -> _Spec:
        specs.check_name(name)
        if not isinstance(spec := snapshot.declared(self._shards).get(name), kind):
            what = "table" if kind is TableSpec else "dense tensor"
            raise InvalidRequest(f"no {what} named {name!r} has been declared")
        return spec

    def _seconds(self, timeout: float | None) -> float:
        return self._shards.timeout if timeout is None else checks.seconds("timeout", timeout)

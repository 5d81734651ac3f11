"""One shard as a server: joins each kind of request to its handler."""

import os
import threading
from collections.abc import Callable
from typing import Any, Literal, Self, TypeVar

from servecore import rpc
from servecore.errors import InvalidRequest
from servecore.ps import messages as m
from servecore.ps.checkpoint.folder import Checkpoints
from servecore.ps.server.exchange import Exchange
from servecore.ps.server.registry import Roster
from servecore.ps.server.shard import Shard
from servecore.ps.server.synchronizer import Quorum
from servecore.ps.settings import integer
from servecore.rpc import typed
from servecore.rpc.transport.keys import PublicKeys, StrPath

_Ask = TypeVar("_Ask", bound=typed.Ask[Any])

MAX_TRAINERS = 2048


class Server:
    """One shard. It learns its place from the order in which clients list the shards.

    `on_lost` says what the death of a trainer does to the others' step. Shard 0's setting counts.
    """

    def __init__(
        self,
        address: str = "tcp://127.0.0.1:0",
        *,
        trainers: int = 1,
        mode: Literal["sync", "async"] = "sync",
        checkpoints: StrPath | None = None,
        on_lost: Literal["fail", "drop"] = "fail",
        keys: rpc.Keys | StrPath | None = None,
        allowed: PublicKeys | None = None,
        insecure: bool = False,
        peer_timeout: float = 10.0,
    ) -> None:
        if mode not in ("sync", "async"):
            raise InvalidRequest(f"mode must be 'sync' or 'async', not {mode!r}")
        if on_lost not in ("fail", "drop"):
            raise InvalidRequest(f"on_lost must be 'fail' or 'drop', not {on_lost!r}")
        self._trainers, self._mode = integer("trainers", trainers, highest=MAX_TRAINERS), mode
        self._instance = os.urandom(8).hex()
        self._layout: tuple[str, ...] = ()
        self._attached: dict[int, int] = {}  # each client's incarnation, by id
        self._lock = threading.Lock()
        self._checkpoints = Checkpoints(checkpoints)
        self._shard = Shard(self._checkpoints)
        self._roster = Roster(self._trainers, drops=on_lost == "drop")
        self._quorum = Quorum(self._roster)
        self._rpc = rpc.Server(
            address,
            rank=0,
            keys=keys,
            allowed=allowed,
            insecure=insecure,
            peer_timeout=peer_timeout,
            threads=(2 * m.MAX_OFFERS + 8) * self._trainers,  # Each wait for the others holds one.
        )
        self._add_handlers()

    @property
    def address(self) -> str:
        return self._rpc.address

    def start(self) -> Self:
        self._rpc.start()
        return self

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.close()

    def wait(self, timeout: float | None = None) -> bool:
        """Block until it is closed or shut down. Returns False if the timeout came first."""
        return self._rpc.wait(timeout)

    def close(self) -> None:
        """Wake all that wait on this shard, and stop."""
        self._roster.close()
        self._rpc.close()
        self._checkpoints.abandon()

    def _add_handlers(self) -> None:
        shard, quorum, folder = self._shard, self._quorum, self._checkpoints
        exchange = Exchange(self._roster)
        self._rpc.watch(self._notice)
        typed.handle(self._rpc, m.Describe, self._describe)
        typed.handle(self._rpc, m.Attach, self._attach)

        self._for_anyone(m.Ping, lambda member, ask: None)
        self._for_anyone(m.Shutdown, self._shut_down)
        self._for_anyone(m.Declare, shard.declare)
        self._for_anyone(m.Advance, shard.advance)
        self._for_anyone(m.ListVariables, shard.list_variables)
        self._for_anyone(m.Pull, shard.pull)
        self._for_anyone(m.ListIds, shard.list_ids)
        self._for_anyone(m.PullChanges, shard.pull_changes)
        self._for_anyone(m.Status, quorum.status)
        self._for_anyone(m.AwaitStep, quorum.await_step)
        self._for_anyone(m.Hold, quorum.hold)
        self._for_anyone(m.Release, quorum.release)
        self._for_anyone(m.ListCheckpoints, folder.list_names)

        self._for_trainers(m.Join, quorum.join)
        self._for_trainers(m.Complete, quorum.complete)
        self._for_trainers(m.Push, shard.push)
        self._for_trainers(m.Progress, quorum.progress)
        self._for_trainers(m.Stage, shard.stage)
        self._for_trainers(m.Step, self._step)
        self._for_trainers(m.Meet, quorum.meet)
        self._for_trainers(m.Conclude, self._conclude)
        self._for_trainers(m.BeginCheckpoint, self._begin_checkpoint)
        self._for_trainers(m.Save, shard.save)
        self._for_trainers(m.CommitCheckpoint, self._commit_checkpoint)
        self._for_trainers(m.VerifyCheckpoint, folder.verify)
        self._for_trainers(m.Load, shard.load)
        self._for_trainers(m.Offer, exchange.offer)
        self._for_trainers(m.Read, exchange.read)
        self._for_trainers(m.Gather, exchange.gather)

    def _for_anyone(self, kind: type[_Ask], handler: Callable[[rpc.Member, _Ask], object]) -> None:
        def run(member: rpc.Member, ask: _Ask) -> object:
            if self._attached.get(member.id) != member.incarnation:
                raise rpc.PeerLost(
                    f"the shard at {self.address} has restarted, or has given this client up"
                )
            return handler(member, ask)

        typed.handle(self._rpc, kind, run)

    def _for_trainers(
        self, kind: type[_Ask], handler: Callable[[rpc.Member, _Ask], object]
    ) -> None:
        def run(member: rpc.Member, ask: _Ask) -> object:
            if member.group != m.TRAINERS or member.rank >= self._trainers:
                raise InvalidRequest(f"{member} is not a trainer")
            return handler(member, ask)

        self._for_anyone(kind, run)

    def _describe(self, _: rpc.Member, ask: m.Describe) -> m.Description:
        return m.Description(m.VERSION, self._instance, self._layout, self._trainers, self._mode)

    def _attach(self, member: rpc.Member, ask: m.Attach) -> None:
        with self._lock:
            if self._layout not in ((), ask.layout):
                raise InvalidRequest("every client must list the same shards in the same order")
            self._shard.index, self._shard.count = ask.layout.index(self._instance), len(ask.layout)
            self._layout, self._attached[member.id] = ask.layout, member.incarnation

    def _notice(self, member: rpc.Member, presence: rpc.Presence) -> None:
        if presence is rpc.Presence.LEFT:
            self._attached.pop(member.id, None)
        self._quorum.notice(member, presence)

    def _step(self, trainer: rpc.Member, ask: m.Step) -> m.Decision:
        self._shard.stage(trainer, ask.stage)
        decision = self._quorum.step(trainer, ask)
        self._shard.advance(trainer, m.Advance(decision))
        return decision

    def _begin_checkpoint(self, _: rpc.Member, ask: m.BeginCheckpoint) -> str:
        self._quorum.check_task(ask.task)
        return self._checkpoints.begin()

    def _commit_checkpoint(self, _: rpc.Member, ask: m.CommitCheckpoint) -> None:
        # If the task has lasted, no step came between the shards' files.
        self._quorum.check_task(ask.task)
        self._checkpoints.commit(ask)

    def _conclude(self, trainer: rpc.Member, ask: m.Conclude) -> m.Decision:
        self._quorum.check_task(ask.task)
        self._checkpoints.abandon()
        return self._quorum.conclude(trainer, ask)

    def _shut_down(self, _: rpc.Member, ask: m.Shutdown) -> None:
        self._roster.close()
        threading.Thread(target=self.close, name="servecore-ps-shutdown", daemon=True).start()

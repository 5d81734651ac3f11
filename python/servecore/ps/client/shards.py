"""A client's connection to all the shards, and reads that see one step on each."""

import contextlib
import itertools
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, TypeAlias, TypeVar

from servecore import rpc
from servecore.errors import InvalidRequest
from servecore.ps import messages as m
from servecore.ps.errors import BadCheckpoint
from servecore.rpc import checks, typed
from servecore.rpc.context import MAX_WORLD_SIZE

_Reply = TypeVar("_Reply")
Question: TypeAlias = Callable[[int, m.Decision | None], typed.Ask[m.Answer]]

_PING_SECONDS = 0.25
_GRACE_SECONDS = 5.0  # for the leader to say whom a wait lacked
_ERRORS = (
    BadCheckpoint,
    OSError,
    PermissionError,
    FileExistsError,
    NotADirectoryError,
    MemoryError,
)


class Shards:
    def __init__(
        self, addresses: Sequence[str] | str, rank: int | None, timeout: float, **options: Any
    ) -> None:
        self.timeout = timeout
        self.decision = m.Decision()
        self.client = rpc.Client(
            addresses,
            group=f"evaluator {os.urandom(8).hex()}" if rank is None else m.TRAINERS,
            rank=rank or 0,
            world_size=1 if rank is None else MAX_WORLD_SIZE,
            timeout=timeout,
            **options,
        )
        self.caller = typed.Caller(self.client, *_ERRORS)
        self.all = range(len(self.client.servers))
        self._ticks = [0 for _ in self.all]  # that each shard is known to have reached
        self._tokens = itertools.count()
        try:
            self.trainers, self.mode = self._attach(rank)
        except BaseException:
            self.client.close()
            raise

    def _attach(self, rank: int | None) -> tuple[int, str]:
        found = self.ask_each({shard: m.Describe() for shard in self.all})
        leader, layout = found[m.LEADER], tuple(each.instance for each in found)
        for address, each in zip(self.client.servers, found, strict=True):
            if each.version != m.VERSION:
                raise InvalidRequest(f"the shard at {address} runs another version of servecore")
            if (each.trainers, each.mode) != (leader.trainers, leader.mode):
                raise InvalidRequest(
                    f"the shard at {address} has trainers={each.trainers} and mode={each.mode!r}, "
                    f"and shard 0 has trainers={leader.trainers} and mode={leader.mode!r}"
                )
            if each.layout not in ((), layout):
                raise InvalidRequest(
                    f"the shard at {address} belongs with other shards, or in another order. "
                    "If one has restarted, restart them all and restore a checkpoint."
                )
        if rank is not None and rank >= leader.trainers:
            raise InvalidRequest(f"rank {rank} is too high for trainers={leader.trainers}")
        self.ask_in_turn(lambda shard: m.Attach(layout))
        return leader.trainers, leader.mode

    def learn(self, decision: m.Decision) -> None:
        if (decision.tick, decision.step) > (self.decision.tick, self.decision.step):
            self.decision = decision

    def news(self, shard: int) -> m.Decision | None:
        """Return the latest decision, unless that shard has had it."""
        decision = self.decision
        return decision if self._ticks[shard] < decision.tick else None

    def spread(self, decision: m.Decision, shards: Iterable[int]) -> None:
        """Have the decision carried out. Requires: the shards that are left out have done so."""
        self.learn(decision)
        self.ask_each({shard: m.Advance(decision) for shard in shards if self.news(shard)})
        self._ticks = [max(tick, decision.tick) for tick in self._ticks]

    def ask_leader(self, ask: typed.Ask[_Reply], timeout: float | None = None) -> _Reply:
        return self.caller.call(ask, m.LEADER, timeout)

    def ask_each(
        self, asks: Mapping[int, typed.Ask[_Reply]], timeout: float | None = None
    ) -> list[_Reply]:
        if len(asks) == 1:
            return [self.caller.call(ask, shard, timeout) for shard, ask in asks.items()]
        futures = [self.caller.submit(ask, shard, timeout) for shard, ask in asks.items()]
        return [self.caller.result(future) for future in futures]

    def ask_in_turn(self, ask: Callable[[int], typed.Ask[None]]) -> None:
        """Ask the leader first, so that what it refuses reaches no other shard."""
        self.ask_leader(ask(m.LEADER))
        self.ask_each({shard: ask(shard) for shard in self.all[1:]})

    def start_waiting(self, ask: typed.Ask[_Reply], timeout: float) -> Future[_Reply]:
        return self.caller.submit(ask, m.LEADER, min(timeout + _GRACE_SECONDS, checks.MAX_SECONDS))

    def finish_waiting(self, future: Future[_Reply]) -> _Reply:
        """Return the leader's answer, or raise as soon as any shard is found dead."""
        pings: dict[int, Future[None]] = {}
        while not _is_done(future, _PING_SECONDS):
            for shard in self.all[1:]:
                if shard in pings and pings[shard].done():
                    self.caller.result(pings.pop(shard))
                if shard not in pings:
                    pings[shard] = self.caller.submit(m.Ping(), shard)
        return self.caller.result(future)

    def wait_for(self, ask: typed.Ask[_Reply], timeout: float) -> _Reply:
        return self.finish_waiting(self.start_waiting(ask, timeout))

    def read(self, shards: Sequence[int], question: Question) -> list[m.Reading]:
        """Return the shards' answers, all from one step."""
        readings, deadline = self.read_once(shards, question), time.monotonic() + self.timeout
        while len(readings) > 1 and any(reading.tick != readings[0].tick for reading in readings):
            if time.monotonic() > deadline:
                raise rpc.Timeout(f"the shards were not at one step within {self.timeout:g} s")
            with self.held(self.timeout):
                readings = self.read_once(shards, question)
        return readings

    def read_once(self, shards: Sequence[int], question: Question) -> list[m.Reading]:
        answers = self.ask_each({shard: question(shard, self.news(shard)) for shard in shards})
        for shard, (tick, _) in zip(shards, answers, strict=True):
            self._ticks[shard] = tick
        return list(map(m.Reading._make, answers))

    @contextlib.contextmanager
    def held(self, seconds: float) -> Iterator[m.Decision]:
        """Put off the next step until the block ends, or for `seconds` at most."""
        token = next(self._tokens)
        try:
            self.learn(decision := self.wait_for(m.Hold(token, seconds), seconds))
            yield decision
        finally:
            with contextlib.suppress(rpc.PeerLost, rpc.Refused):
                self.caller.submit(m.Release(token))


def _is_done(future: Future[Any], seconds: float) -> bool:
    try:
        future.exception(seconds)
    except TimeoutError:
        return False
    return True

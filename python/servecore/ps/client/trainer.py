"""A client's part in the job: its gradients, its steps and its meetings with the others."""

import atexit
import contextlib
import itertools
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, TypeVar

from servecore import rpc
from servecore.errors import InvalidRequest
from servecore.ps import messages as m
from servecore.ps.client.gradients import Gradients
from servecore.ps.client.shards import Shards
from servecore.rpc.transport.futures import in_background

_Result = TypeVar("_Result")

_MAX_PREFETCHES = 256


class Trainer:
    """Also stands for an evaluator, which has no rank and only reads."""

    def __init__(self, shards: Shards, rank: int | None) -> None:
        self.shards = shards
        self.is_training = rank is not None
        self.pending: dict[str, Gradients] = {}
        self._turn = threading.RLock()  # held for a step or a meeting
        self._serial: int | None = None  # None while the leader may hold a request of ours
        self._attempts = itertools.count()
        self._prefetches: set[futures.Future[Any]] = set()
        if self.is_training:
            self._join()
            atexit.register(self._abandon)

    def check_training(self) -> None:
        if not self.is_training:
            raise InvalidRequest("this client only reads: it has no rank, or has called complete()")

    def push(self, gradients: Gradients) -> None:
        self.check_training()
        shards, name = self.shards, gradients.spec.name
        if shards.mode == "async":
            step, parts = shards.decision.step, gradients.by_shard().items()
            shards.ask_each({i: m.Push(shards.news(i), name, step, part) for i, part in parts})
            return
        with self._turn:
            held = self.pending.get(name)
            self.pending[name] = held.plus(gradients) if held else gradients

    def before_reading(self) -> None:
        """Wait for a step that has begun."""
        shards = self.shards
        if self.is_training:
            with self._turn:
                self._settle()
        elif shards.mode == "sync":
            shards.learn(shards.wait_for(m.AwaitStep(shards.timeout), shards.timeout))

    def global_step(self) -> int:
        if not self.is_training:
            return self.shards.ask_leader(m.Status()).step
        if self._turn.acquire(blocking=False):  # Otherwise another thread is in a step.
            try:
                self._settle()
            finally:
                self._turn.release()
        return self.shards.decision.step

    def prefetch(self, read: Callable[[], _Result]) -> futures.Future[_Result]:
        """Read in the background. The next step waits for it."""
        with self._turn:
            self._prefetches = {future for future in self._prefetches if not future.done()}
            if len(self._prefetches) >= _MAX_PREFETCHES:
                raise rpc.Busy(f"{_MAX_PREFETCHES} prefetches are under way already")
            self._prefetches.add(future := in_background(read, "servecore-ps"))
        return future

    def step(self, timeout: float) -> int:
        shards = self.shards
        if shards.mode == "async":
            self.check_training()
            shards.learn(decision := shards.ask_leader(m.Progress(), timeout))
            return decision.step
        with self._turn:
            pending, self.pending = self.pending, {}
            return self._step_with(pending, timeout)

    def _step_with(self, pending: dict[str, Gradients], timeout: float) -> int:
        shards = self.shards
        with self._in_turn() as serial:
            ticket, tick = serial << 40 | next(self._attempts), shards.decision.tick
            parts = {name: gradients.by_shard() for name, gradients in pending.items()}
            stages = {
                i: m.Stage(shards.news(i), ticket, {k: v[i] for k, v in parts.items() if i in v})
                for i in shards.all
            }
            ask = m.Step(serial, tick, stages.pop(m.LEADER), timeout)
            shards.ask_each(stages, timeout)
            shards.spread(decision := shards.wait_for(ask, timeout), shards.all[1:])
        return decision.step

    def meet(
        self,
        purpose: m.Purpose,
        timeout: float,
        work: Callable[[m.Verdict], int | None] = lambda verdict: None,
    ) -> int:
        """Return the global step. One trainer does `work`, which returns a step that it loaded."""
        shards = self.shards
        with self._in_turn() as serial:
            verdict = shards.wait_for(m.Meet(serial, purpose, timeout), timeout)
            if verdict.failure:
                raise shards.caller.restored(rpc.RemoteError(*verdict.failure))
            shards.learn(decision := verdict.decision)
            if verdict.task:
                decision = self._conduct(verdict, work)
            if isinstance(purpose, m.Restore):
                self.pending = {}
            shards.spread(decision, shards.all)
        return decision.step

    def complete(self) -> None:
        with self._turn:
            if self.pending:
                raise InvalidRequest(f"{min(self.pending)!r} has a gradient that needs a step()")
            if self.is_training:
                futures.wait(self._prefetches)
                self.shards.ask_leader(m.Complete())
                self.is_training = False

    def close(self) -> None:
        atexit.unregister(self._abandon)

    def _abandon(self) -> None:
        """The exit code is unknown here, so a trainer that is still open counts as failed."""
        self.shards.client.__exit__(SystemExit, SystemExit(1), None)

    def _conduct(self, verdict: m.Verdict, work: Callable[[m.Verdict], int | None]) -> m.Decision:
        try:
            step = work(verdict)
        except BaseException as error:
            with contextlib.suppress(rpc.PeerLost, rpc.Refused):
                self.shards.ask_leader(m.Conclude(verdict.task, (type(error).__name__, str(error))))
            raise
        return self.shards.ask_leader(m.Conclude(verdict.task, None, step))

    def _join(self) -> int:
        shards = self.shards
        joined = shards.wait_for(m.Join(shards.timeout), shards.timeout)
        shards.learn(joined.decision)
        self._serial = joined.serial
        return joined.serial

    def _settle(self) -> int:
        """Take back what a failure may have left with the leader, and learn how that ended."""
        return self._serial or self._join()

    @contextlib.contextmanager
    def _in_turn(self) -> Iterator[int]:
        with self._turn:
            self.check_training()
            futures.wait(self._prefetches)
            serial, self._serial = self._settle(), None
            try:
                yield serial
            except (rpc.PeerLost, rpc.Refused):  # Settling now might mean waiting for a dead shard.
                raise
            except BaseException:
                with contextlib.suppress(rpc.PeerLost, rpc.Refused):
                    self._settle()
                raise
            self._serial = serial

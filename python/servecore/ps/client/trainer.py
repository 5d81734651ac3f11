"""A client's part in training: its pending gradients, its steps and its collective calls."""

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
    """The training state of one client. An evaluator has one too, with `is_training` False."""

    def __init__(self, shards: Shards, rank: int | None) -> None:
        self.shards = shards
        self.is_training = rank is not None
        self.pending: dict[str, Gradients] = {}
        self._step_lock = threading.RLock()  # held throughout a step or a collective call
        # From the last Join. It is None during a step or collective call, and stays None if that
        # call fails, because the leader may then still count this trainer as waiting.
        self._serial: int | None = None
        self._attempts = itertools.count()
        self._prefetches: set[futures.Future[Any]] = set()
        if self.is_training:
            self._join()
            atexit.register(self._close_as_failed)

    def check_training(self) -> None:
        if not self.is_training:
            raise InvalidRequest("this client only reads: it has no rank, or has called complete()")

    def push(self, gradients: Gradients) -> None:
        self.check_training()
        shards, name = self.shards, gradients.spec.name
        if shards.mode == "async":
            step, parts = shards.decision.step, gradients.by_shard().items()
            shards.ask_each(
                {i: m.Push(shards.unseen_decision(i), name, step, part) for i, part in parts}
            )
            return
        with self._step_lock:
            earlier = self.pending.get(name)
            self.pending[name] = earlier.plus(gradients) if earlier else gradients

    def before_reading(self) -> None:
        """Wait for a step that is in progress, so that the read which follows sees its result."""
        shards = self.shards
        if self.is_training:
            with self._step_lock:
                self._rejoin_if_needed()
        elif shards.mode == "sync":
            shards.note_decision(shards.wait_for(m.AwaitStep(shards.timeout), shards.timeout))

    def global_step(self) -> int:
        if not self.is_training:
            return self.shards.ask_leader(m.Status()).step
        if self._step_lock.acquire(blocking=False):  # Otherwise another thread is in a step.
            try:
                self._rejoin_if_needed()
            finally:
                self._step_lock.release()
        return self.shards.decision.step

    def prefetch(self, read: Callable[[], _Result]) -> futures.Future[_Result]:
        """Run `read` in the background. The next step or collective call waits for it to end."""
        with self._step_lock:
            self._prefetches = {future for future in self._prefetches if not future.done()}
            if len(self._prefetches) >= _MAX_PREFETCHES:
                raise rpc.Busy(f"{_MAX_PREFETCHES} prefetches are under way already")
            self._prefetches.add(future := in_background(read, "servecore-ps"))
        return future

    def step(self, timeout: float) -> int:
        shards = self.shards
        if shards.mode == "async":
            self.check_training()
            shards.note_decision(decision := shards.ask_leader(m.Progress(), timeout))
            return decision.step
        with self._step_lock:
            pending, self.pending = self.pending, {}
            return self._step_with(pending, timeout)

    def _step_with(self, pending: dict[str, Gradients], timeout: float) -> int:
        shards = self.shards
        with self._synchronized() as serial:
            # The serial is in the high bits, so a rank's tickets also rise across processes.
            ticket, tick = serial << 40 | next(self._attempts), shards.decision.tick
            parts = {name: gradients.by_shard() for name, gradients in pending.items()}
            stages = {
                i: m.Stage(
                    shards.unseen_decision(i), ticket, {k: v[i] for k, v in parts.items() if i in v}
                )
                for i in shards.all
            }
            ask = m.Step(serial, tick, stages.pop(m.LEADER), timeout)
            shards.ask_each(stages, timeout)
            shards.broadcast(decision := shards.wait_for(ask, timeout), shards.all[1:])
        return decision.step

    def meet(
        self,
        collective: m.Collective,
        timeout: float,
        work: Callable[[m.MeetResult], int | None] = lambda result: None,
    ) -> int:
        """Make a collective call, and return the global step.

        For a checkpoint or restore, the leader picks one trainer to run `work`. For a restore,
        `work` returns the step that it loaded.
        """
        shards = self.shards
        with self._synchronized() as serial:
            result = shards.wait_for(m.Meet(serial, collective, timeout), timeout)
            if result.failure:
                raise shards.caller.restored(rpc.RemoteError(*result.failure))
            shards.note_decision(decision := result.decision)
            if result.task:
                decision = self._execute(result, work)
            if isinstance(collective, m.Restore):
                self.pending = {}
            shards.broadcast(decision, shards.all)
        return decision.step

    def complete(self) -> None:
        with self._step_lock:
            if self.pending:
                raise InvalidRequest(f"{min(self.pending)!r} has a gradient that needs a step()")
            if self.is_training:
                futures.wait(self._prefetches)
                self.shards.ask_leader(m.Complete())
                self.is_training = False

    def close(self) -> None:
        atexit.unregister(self._close_as_failed)

    def _close_as_failed(self) -> None:
        """Run at exit. The exit code is unknown here, so a trainer left open counts as failed."""
        self.shards.client.__exit__(SystemExit, SystemExit(1), None)

    def _execute(
        self, result: m.MeetResult, work: Callable[[m.MeetResult], int | None]
    ) -> m.Decision:
        """Do a task's work, and report its success or failure to the leader."""
        try:
            step = work(result)
        except BaseException as error:
            with contextlib.suppress(rpc.PeerLost, rpc.Refused):
                self.shards.ask_leader(m.Conclude(result.task, (type(error).__name__, str(error))))
            raise
        return self.shards.ask_leader(m.Conclude(result.task, None, step))

    def _join(self) -> int:
        shards = self.shards
        joined = shards.wait_for(m.Join(shards.timeout), shards.timeout)
        shards.note_decision(joined.decision)
        self._serial = joined.serial
        return joined.serial

    def _rejoin_if_needed(self) -> int:
        """Return the serial of the current Join, joining again if the last call failed.

        Joining cancels the failed request, and fetches the latest decision. That tells the trainer
        whether the failed step was applied after all.
        """
        return self._serial or self._join()

    @contextlib.contextmanager
    def _synchronized(self) -> Iterator[int]:
        """Wrap a step or a collective call. Yields the serial to send with it."""
        with self._step_lock:
            self.check_training()
            futures.wait(self._prefetches)
            serial, self._serial = self._rejoin_if_needed(), None
            try:
                yield serial
            except (rpc.PeerLost, rpc.Refused):
                raise  # Rejoining now might wait for a dead shard, so the next call does it.
            except BaseException:
                with contextlib.suppress(rpc.PeerLost, rpc.Refused):
                    self._rejoin_if_needed()
                raise
            self._serial = serial

"""The leader's decisions: who takes part in each step, and when the trainers have all met.

Nothing is decided until every trainer that is needed waits for something. Then those that wait for
a step take one, and those at a barrier sit it out. So no outcome depends on the order of arrival.
"""

import dataclasses
import itertools
import math
import time

from servecore.errors import InvalidRequest
from servecore.ps import messages as m
from servecore.ps.server.registry import Roster, Standing
from servecore.rpc import Member, PeerLost, Presence


@dataclasses.dataclass(slots=True)
class _Waiter:
    purpose: m.Purpose | None  # None for a step
    ticket: int = 0
    outcome: m.Verdict | Exception | None = None
    task: "_Task | None" = None


@dataclasses.dataclass(slots=True)
class _Task:
    """A checkpoint or restore, which one trainer conducts while the others wait."""

    number: int
    conductor: int
    audience: list[_Waiter]


class Quorum:
    def __init__(self, roster: Roster) -> None:
        self._roster, self._changed = roster, roster.changed
        self._decision = m.Decision()
        self._waiters: dict[int, _Waiter] = {}  # by rank
        self._task: _Task | None = None
        self._task_numbers = itertools.count(1)
        self._holds: dict[tuple[int, int], float] = {}  # when each client's each token expires
        self._is_held_up = False  # a step is ready but for the holds

    def join(self, trainer: Member, ask: m.Join) -> m.Joined:
        with self._changed:
            self._withdraw(trainer.rank)
            return m.Joined(self._roster.join(trainer, ask.timeout), self._decision)

    def complete(self, trainer: Member, ask: m.Complete) -> None:
        self.notice(trainer, Presence.LEFT)

    def notice(self, member: Member, presence: Presence) -> None:
        with self._changed:
            if presence is not Presence.JOINED:
                self._holds = {key: at for key, at in self._holds.items() if key[0] != member.id}
            if self._roster.is_seated(member):
                seat = self._roster.seats[member.rank]
                if presence is Presence.JOINED and seat.standing is Standing.LOST:
                    seat.standing = Standing.ACTIVE
                elif presence is not Presence.JOINED and seat.standing is Standing.ACTIVE:
                    self._withdraw(member.rank)
                    if presence is Presence.LOST:
                        self._roster.lose(member.rank)
                    else:
                        seat.standing = Standing.COMPLETE
            self._changed.notify_all()

    def progress(self, trainer: Member, ask: m.Progress) -> m.Decision:
        with self._changed:
            self._roster.check(trainer)
            self._roster.report_losses(trainer.rank, "step()")
            self._decision = dataclasses.replace(self._decision, step=self._decision.step + 1)
            return self._decision

    def step(self, trainer: Member, ask: m.Step) -> m.Decision:
        with self._changed:
            self._roster.check(trainer, ask.serial)
            if ask.tick != self._decision.tick:
                raise PeerLost(f"step() failed: the job went on while rank {trainer.rank} was lost")
            return self._wait(trainer.rank, _Waiter(None, ask.stage.ticket), ask.timeout).decision

    def meet(self, trainer: Member, ask: m.Meet) -> m.Verdict:
        with self._changed:
            self._roster.check(trainer, ask.serial)
            return self._wait(trainer.rank, _Waiter(ask.purpose), ask.timeout)

    def check_task(self, number: int) -> None:
        with self._changed:
            if not self._task or self._task.number != number:
                raise PeerLost("this trainer was lost while it worked for the others")

    def conclude(self, _: Member, ask: m.Conclude) -> m.Decision:
        with self._changed:
            self.check_task(ask.task)
            if ask.restored_step is not None:
                self._decision = m.Decision(
                    self._decision.tick + 1, ask.restored_step, (), ask.task
                )
                stale = [rank for rank, waiter in self._waiters.items() if not waiter.purpose]
                self._release(stale, PeerLost("step() failed: a checkpoint was restored meanwhile"))
            self._end_task(m.Verdict(self._decision, 0, ask.failure))
            return self._decision

    def status(self, _: Member, ask: m.Status) -> m.Decision:
        return self._decision

    def await_step(self, _: Member, ask: m.AwaitStep) -> m.Decision:
        def missing() -> list[int] | None:
            is_open = any(not waiter.purpose for waiter in self._waiters.values())
            return self._absent() if is_open and self._decision.tick == tick else None

        with self._changed:
            tick = self._decision.tick
            self._roster.wait(missing, ask.timeout, "a pull")
            return self._decision

    def hold(self, reader: Member, ask: m.Hold) -> m.Decision:
        def missing() -> list[int] | None:  # or readers that overlap could hold steps off for ever
            is_held_up = self._is_held_up and self._waiters and not self._absent()
            return [] if is_held_up else None

        with self._changed:
            self._roster.wait(missing, ask.seconds, "a read")
            self._holds[reader.id, ask.token] = time.monotonic() + ask.seconds
            return self._decision

    def release(self, reader: Member, ask: m.Release) -> None:
        with self._changed:
            self._holds.pop((reader.id, ask.token), None)
            self._changed.notify_all()

    def _wait(self, rank: int, waiter: _Waiter, timeout: float) -> m.Verdict:
        what = waiter.purpose or "step()"

        def missing() -> list[int] | None:
            if waiter.outcome is None and not waiter.task:
                self._roster.report_losses(rank, what)
                self._decide()
            if waiter.outcome is not None:
                return None
            return [waiter.task.conductor] if waiter.task else self._absent()

        self._withdraw(rank)
        self._waiters[rank], self._roster.seats[rank].has_met = waiter, True
        try:
            self._roster.wait(missing, timeout, what, poll=self._until_a_hold_expires)
        finally:
            if self._waiters.get(rank) is waiter:
                del self._waiters[rank]
                self._changed.notify_all()
        if isinstance(waiter.outcome, m.Verdict):
            return waiter.outcome
        assert waiter.outcome
        raise waiter.outcome

    def _absent(self) -> list[int]:
        return [rank for rank in self._roster.needed() if rank not in self._waiters]

    def _until_a_hold_expires(self) -> float:
        return min(self._holds.values(), default=math.inf) - time.monotonic()

    def _decide(self) -> None:
        now, waiters = time.monotonic(), dict(sorted(self._waiters.items()))
        self._holds = {key: expiry for key, expiry in self._holds.items() if expiry > now}
        if self._absent() or any(self._roster.seats[rank].losses for rank in waiters):
            return
        tickets = tuple((rank, each.ticket) for rank, each in waiters.items() if not each.purpose)
        purposes = {waiter.purpose: rank for rank, waiter in waiters.items()}
        self._is_held_up = bool(tickets and self._holds)
        if self._is_held_up:
            return
        if tickets:
            self._decision = m.Decision(self._decision.tick + 1, self._decision.step + 1, tickets)
            self._release([rank for rank, _ in tickets], m.Verdict(self._decision))
        elif len(purposes) > 1:
            calls = ", and ".join(f"rank {rank} called {what}" for what, rank in purposes.items())
            self._release(list(waiters), InvalidRequest(f"the trainers disagree: {calls}"))
        elif m.Barrier() in purposes:
            self._release(list(waiters), m.Verdict(self._decision))
        else:
            conductor, *others = waiters
            self._task = _Task(next(self._task_numbers), conductor, [])
            for rank in others:
                self._task.audience.append(waiter := self._waiters.pop(rank))
                waiter.task = self._task
            self._release([conductor], m.Verdict(self._decision, self._task.number))

    def _release(self, ranks: list[int], outcome: m.Verdict | Exception) -> None:
        for rank in ranks:
            self._waiters.pop(rank).outcome = outcome
        self._changed.notify_all()

    def _withdraw(self, rank: int) -> None:
        if rank in self._waiters:
            self._release([rank], PeerLost(f"rank {rank} has been taken out of the quorum"))
        if self._task and self._task.conductor == rank:
            why = f"the job has lost rank {rank}, which was saving or restoring for the others"
            self._end_task(PeerLost(why))

    def _end_task(self, outcome: m.Verdict | Exception) -> None:
        assert self._task
        for waiter in self._task.audience:
            waiter.outcome = outcome
        self._task = None
        self._changed.notify_all()

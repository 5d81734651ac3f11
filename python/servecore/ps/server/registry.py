"""The leader's record of which trainers are in the job.

The condition `TrainerRegistry.changed` guards the registry, and also the state of the
`Synchronizer` and the `Exchange`. Callers must hold it for every method except `close`.
"""

import dataclasses
import enum
import itertools
import threading
import time
from collections.abc import Callable, Iterable

from servecore.rpc import Member, PeerLost, Timeout
from servecore.rpc.context import name_ranks


class RankStatus(enum.Enum):
    EXPECTED = enum.auto()  # has not joined yet
    ACTIVE = enum.auto()
    LOST = enum.auto()  # died or was disconnected, and may rejoin
    COMPLETE = enum.auto()  # called complete() or close()


@dataclasses.dataclass(slots=True)
class RankState:
    status: RankStatus = RankStatus.EXPECTED
    incarnation: int = -1  # of the rpc.Member that has this rank
    serial: int = 0  # of its latest Join
    has_synchronized: bool = False  # It has called step() or a collective in this job.
    # Ranks that were lost, and for which this trainer has not yet been given a PeerLost.
    unreported_losses: set[int] = dataclasses.field(default_factory=set)


class TrainerRegistry:
    def __init__(self, trainers: int, *, drops_lost: bool) -> None:
        self.changed = threading.Condition()
        self.states = [RankState() for _ in range(trainers)]
        self.drops_lost = drops_lost
        self._serials = itertools.count(1)
        self._is_closed = False

    def required(self) -> list[int]:
        """Return the ranks that a step or a collective call has to wait for."""
        gone = (RankStatus.COMPLETE, RankStatus.LOST) if self.drops_lost else (RankStatus.COMPLETE,)
        return [rank for rank, state in enumerate(self.states) if state.status not in gone]

    def lost_among(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self.states[rank].status is RankStatus.LOST]

    def is_registered(self, member: Member) -> bool:
        """Tell whether this client is the one that last joined with its rank."""
        states = self.states[member.rank : member.rank + 1]
        return any(state.incarnation == member.incarnation for state in states)

    def join(self, trainer: Member, timeout: float) -> int:
        """Make a trainer active, and return the serial of this Join.

        If the rank has already completed, and no trainer is active, this starts a new job. If other
        trainers are still active and the rank had trained with them, it first waits for them to
        end.
        """

        def missing() -> list[int] | None:
            state = self.states[trainer.rank]
            if state.status is not RankStatus.COMPLETE:
                return None
            active = [i for i, each in enumerate(self.states) if each.status is RankStatus.ACTIVE]
            if not active:
                self.states = [RankState() for _ in self.states]
            return active if active and state.has_synchronized else None

        self.wait(missing, timeout, f"rank {trainer.rank} has completed, and joining the next job")
        state = self.states[trainer.rank]
        if state.incarnation != trainer.incarnation:
            state.incarnation, state.unreported_losses = trainer.incarnation, set()
        state.status, state.serial = RankStatus.ACTIVE, next(self._serials)
        return state.serial

    def mark_lost(self, rank: int) -> None:
        self.states[rank].status = RankStatus.LOST
        for state in [] if self.drops_lost else self.states:
            if state.status is RankStatus.ACTIVE:
                state.unreported_losses.add(rank)

    def check(self, trainer: Member, serial: int | None = None) -> None:
        """Raise PeerLost unless this trainer is active and has not rejoined since `serial`."""
        state = self.states[trainer.rank]
        is_current = self.is_registered(trainer) and serial in (None, state.serial)
        if not is_current or state.status is not RankStatus.ACTIVE:
            raise PeerLost(f"rank {trainer.rank} has been removed from the job")

    def report_losses(self, rank: int, what: object) -> None:
        """Raise PeerLost if any trainer was lost since the last report to this rank."""
        state = self.states[rank]
        if lost := sorted(state.unreported_losses):
            state.unreported_losses = set()
            raise PeerLost(f"{what} failed: the job has lost {name_ranks(lost)}")

    def wait(
        self,
        missing: Callable[[], list[int] | None],
        timeout: float,
        what: object,
        *,
        poll: Callable[[], float] = lambda: float("inf"),
    ) -> None:
        """Wait until `missing()` returns None.

        Until then, `missing()` returns the ranks being waited for, or an empty list if the wait is
        for a reader's hold. It is called on each change, and at least every `poll()` seconds.
        `what` names the operation in error messages.
        """
        deadline = time.monotonic() + timeout
        while (ranks := missing()) is not None:
            if self._is_closed:
                raise PeerLost(f"{what} failed: the parameter server was shut down")
            if (remaining := deadline - time.monotonic()) <= 0:
                whom = name_ranks(ranks) if ranks else "a reader"
                if lost := self.lost_among(ranks):
                    raise PeerLost(f"{what} failed: lost {name_ranks(lost)} did not rejoin in time")
                raise Timeout(f"{what} timed out after {timeout:g} s, waiting for {whom}")
            self.changed.wait(min(remaining, poll()))

    def close(self) -> None:
        with self.changed:
            self._is_closed = True
            self.changed.notify_all()

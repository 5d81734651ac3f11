"""Where each trainer stands, as the leader knows it. One condition guards this and its users."""

import dataclasses
import enum
import itertools
import threading
import time
from collections.abc import Callable, Iterable

from servecore.rpc import Member, PeerLost, Timeout
from servecore.rpc.context import name_ranks


class Standing(enum.Enum):
    EXPECTED = enum.auto()
    ACTIVE = enum.auto()
    LOST = enum.auto()
    COMPLETE = enum.auto()


@dataclasses.dataclass(slots=True)
class Seat:
    standing: Standing = Standing.EXPECTED
    incarnation: int = -1
    serial: int = 0  # of its latest Join
    has_met: bool = False  # It has waited for the others in this job.
    losses: set[int] = dataclasses.field(default_factory=set)  # ranks that it is yet to hear of


class Roster:
    def __init__(self, trainers: int, *, drops: bool) -> None:
        self.changed = threading.Condition()
        self.seats = [Seat() for _ in range(trainers)]
        self.drops = drops
        self._serials = itertools.count(1)
        self._is_closed = False

    def needed(self) -> list[int]:
        """Return the ranks that the others wait for."""
        gone = (Standing.COMPLETE, Standing.LOST) if self.drops else (Standing.COMPLETE,)
        return [rank for rank, seat in enumerate(self.seats) if seat.standing not in gone]

    def lost_among(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if self.seats[rank].standing is Standing.LOST]

    def is_seated(self, member: Member) -> bool:
        seats = self.seats[member.rank : member.rank + 1]
        return any(seat.incarnation == member.incarnation for seat in seats)

    def join(self, trainer: Member, timeout: float) -> int:
        """A rank that has finished its part starts the next job, once the others have too."""

        def missing() -> list[int] | None:
            seat = self.seats[trainer.rank]
            if seat.standing is not Standing.COMPLETE:
                return None
            active = [i for i, each in enumerate(self.seats) if each.standing is Standing.ACTIVE]
            if not active:
                self.seats = [Seat() for _ in self.seats]
            return active if active and seat.has_met else None

        self.wait(missing, timeout, f"rank {trainer.rank} has completed, and joining the next job")
        seat = self.seats[trainer.rank]
        if seat.incarnation != trainer.incarnation:
            seat.incarnation, seat.losses = trainer.incarnation, set()
        seat.standing, seat.serial = Standing.ACTIVE, next(self._serials)
        return seat.serial

    def lose(self, rank: int) -> None:
        self.seats[rank].standing = Standing.LOST
        for seat in [] if self.drops else self.seats:
            if seat.standing is Standing.ACTIVE:
                seat.losses.add(rank)

    def check(self, trainer: Member, serial: int | None = None) -> None:
        """Raise unless this trainer is in the quorum, and has not joined again since `serial`."""
        seat = self.seats[trainer.rank]
        is_current = self.is_seated(trainer) and serial in (None, seat.serial)
        if not is_current or seat.standing is not Standing.ACTIVE:
            raise PeerLost(f"rank {trainer.rank} has been taken out of the quorum")

    def report_losses(self, rank: int, what: object) -> None:
        """Raise if trainers were lost since this one last heard."""
        seat = self.seats[rank]
        if losses := sorted(seat.losses):
            seat.losses = set()
            raise PeerLost(f"{what} failed: the job has lost {name_ranks(losses)}")

    def wait(
        self,
        missing: Callable[[], list[int] | None],
        timeout: float,
        what: object,
        *,
        poll: Callable[[], float] = lambda: float("inf"),
    ) -> None:
        """Return once `missing` returns None, and until then ask it at least every `poll()` s."""
        deadline = time.monotonic() + timeout
        while (ranks := missing()) is not None:
            if self._is_closed:
                raise PeerLost(f"{what} failed: the parameter server was shut down")
            if (left := deadline - time.monotonic()) <= 0:
                whom = name_ranks(ranks) if ranks else "a reader"
                if lost := self.lost_among(ranks):
                    raise PeerLost(f"{what} failed: lost {name_ranks(lost)} did not rejoin in time")
                raise Timeout(f"{what} timed out after {timeout:g} s, waiting for {whom}")
            self.changed.wait(min(left, poll()))

    def close(self) -> None:
        with self.changed:
            self._is_closed = True
            self.changed.notify_all()

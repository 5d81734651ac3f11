"""Values that trainers offer to their peers, which the leader keeps until each has read them."""

import dataclasses
from typing import Any

from servecore.errors import InvalidRequest
from servecore.ps import messages as m
from servecore.ps.roster import Roster
from servecore.rpc import Member, PeerLost
from servecore.rpc.groups import name_ranks


@dataclasses.dataclass(slots=True)
class _Offered:
    payload: Any
    readers: set[int]  # that have had it


class Exchange:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._offers: dict[tuple[int, str | None], _Offered] = {}

    def offer(self, trainer: Member, ask: m.Offer) -> None:
        key, offered = (trainer.rank, ask.name), _Offered(ask.payload, {trainer.rank})
        what = "all_gather()" if ask.name is None else f"offer({ask.name!r})"

        def missing() -> list[int] | None:
            if self._offers.get(key) is not offered:
                raise InvalidRequest(f"{what} was made again before every peer had read it")
            unread = [rank for rank in self._roster.needed() if rank not in offered.readers]
            return self._still(unread, trainer, what)

        with self._roster.changed:
            self._offers[key] = offered
            self._roster.changed.notify_all()
            try:
                self._roster.wait(missing, ask.timeout, what)
            finally:
                if self._offers.get(key) is offered:
                    del self._offers[key]

    def read(self, trainer: Member, ask: m.Read) -> dict[int, Any]:
        what = "all_gather()" if ask.name is None else f"read({ask.name!r})"
        found: dict[int, Any] = {}

        def missing() -> list[int] | None:
            self._roster.check(trainer)
            peers = [rank for rank in self._roster.needed() if rank != trainer.rank]
            if ask.rank is not None and ask.rank not in peers:
                raise PeerLost(f"{what} failed: rank {ask.rank} has left the job")
            wanted = [rank for rank in peers if ask.rank in (None, rank)]
            for rank in set(wanted) - found.keys():
                offered = self._offers.get((rank, ask.name))
                if offered and trainer.rank not in offered.readers:
                    offered.readers.add(trainer.rank)
                    found[rank] = offered.payload
                    self._roster.changed.notify_all()
            return self._still([rank for rank in wanted if rank not in found], trainer, what)

        with self._roster.changed:
            self._roster.wait(missing, ask.timeout, what)
        return found

    def _still(self, missing: list[int], trainer: Member, what: str) -> list[int] | None:
        self._roster.check(trainer)
        if lost := self._roster.lost_among(missing):
            raise PeerLost(f"{what} failed: the job has lost {name_ranks(lost)}")
        return missing or None

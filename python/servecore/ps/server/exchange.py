"""Values that trainers offer to their peers, which the leader keeps until each has read them."""

import dataclasses
from collections.abc import Callable
from typing import Any

from servecore.errors import InvalidRequest
from servecore.ps import messages as m
from servecore.ps.server.registry import Roster
from servecore.rpc import Member, PeerLost
from servecore.rpc.context import name_ranks


@dataclasses.dataclass(slots=True)
class _Offered:
    payload: Any
    readers: set[int]  # that have had it
    gathered: dict[int, Any] | None = None


class Exchange:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._offers: dict[tuple[int, str | None], _Offered] = {}  # all_gather's have no name

    def offer(self, trainer: Member, ask: m.Offer) -> None:
        def unread() -> list[int]:
            return [rank for rank in self._roster.needed() if rank not in offered.readers]

        offered = _Offered(ask.payload, {trainer.rank})
        self._keep(trainer, ask.name, offered, unread, ask.timeout)

    def read(self, trainer: Member, ask: m.Read) -> Any:
        what, key = f"read({ask.name!r})", (ask.rank, ask.name)

        def missing() -> list[int] | None:
            if ask.rank not in self._roster.needed():
                raise PeerLost(f"{what} failed: rank {ask.rank} has left the job")
            self._roster.check(trainer)
            is_there = key in self._offers and trainer.rank not in self._offers[key].readers
            return self._still([] if is_there else [ask.rank], what)

        with self._roster.changed:
            self._roster.wait(missing, ask.timeout, what)
            self._offers[key].readers.add(trainer.rank)
            self._roster.changed.notify_all()
            return self._offers[key].payload

    def gather(self, trainer: Member, ask: m.Gather) -> dict[int, Any] | None:
        """Offer, and read once all have offered. All read at one moment, so rounds cannot mix."""

        def absent() -> list[int]:
            ranks = self._roster.needed()
            if missing := [rank for rank in ranks if (rank, None) not in self._offers]:
                return missing
            if lost := self._roster.lost_among(ranks):
                return lost
            offers = {rank: self._offers.pop((rank, None)) for rank in ranks}
            payloads = {rank: each.payload for rank, each in offers.items()}
            for each in offers.values():
                each.gathered = payloads
            self._roster.changed.notify_all()
            return []

        self._keep(trainer, None, offered := _Offered(ask.payload, set()), absent, ask.timeout)
        return offered.gathered

    def _keep(
        self,
        trainer: Member,
        name: str | None,
        offered: _Offered,
        awaited: Callable[[], list[int]],
        timeout: float,
    ) -> None:
        key, what = (trainer.rank, name), "all_gather()" if name is None else f"offer({name!r})"

        def missing() -> list[int] | None:
            if offered.gathered is not None:
                return None
            if self._offers.get(key) is not offered:
                raise InvalidRequest(f"{what} was made again before every peer had read it")
            self._roster.check(trainer)
            return self._still(awaited(), what)

        with self._roster.changed:
            self._offers[key] = offered
            self._roster.changed.notify_all()
            try:
                self._roster.wait(missing, timeout, what)
            finally:
                if self._offers.get(key) is offered:
                    del self._offers[key]

    def _still(self, missing: list[int], what: str) -> list[int] | None:
        if lost := self._roster.lost_among(missing):
            raise PeerLost(f"{what} failed: the job has lost {name_ranks(lost)}")
        return missing or None

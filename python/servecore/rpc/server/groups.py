"""A group's members and its barrier. The server's lock is held around every method."""

from collections.abc import Callable
from typing import TypeAlias

from servecore.rpc.context import name_ranks
from servecore.rpc.errors import PeerLost, Timeout
from servecore.rpc.members import Presence

Release: TypeAlias = Callable[[PeerLost | Timeout | None], None]


class Group:
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.ids: dict[int, int] = {}
        self.present: set[int] = set()
        self.emptied = 0.0  # when its last session ended
        self._left: set[int] = set()
        self._lost: set[int] = set()
        self._waiting: dict[int, dict[int, Release]] = {}  # by rank, then by call
        self._gave_up: set[int] = set()

    @property
    def is_finished(self) -> bool:
        return len(self._left) == self.size

    def admit(self, rank: int, size: int) -> None:
        """Prepare for a new client. One that returns to an empty group starts the job again."""
        if not self.present and (rank in self.ids or size != self.size):
            self.size, self._left, self._lost, self._gave_up = size, set(), set(), set()

    def update(self, rank: int, presence: Presence) -> None:
        for ranks in (self.present, self._left, self._lost, self._gave_up):
            ranks.discard(rank)
        if presence is Presence.JOINED:
            self.present.add(rank)
        elif presence is Presence.LOST:
            self._lost.add(rank)
        else:
            self._left.add(rank)
            self._waiting.pop(rank, None)
        self._release()

    def arrive(self, rank: int, call: int, release: Release) -> None:
        self._waiting.setdefault(rank, {})[call] = release
        self._gave_up.discard(rank)
        self._release()

    def withdraw(self, rank: int, call: int) -> None:
        if not (release := self._waiting.get(rank, {}).pop(call, None)):
            return
        seen = self._waiting.keys() | self._left | self._gave_up
        parts = []
        if len(seen) < self.size:
            parts.append(f"{name_ranks(r for r in range(self.size) if r not in seen)} did not come")
        if self._gave_up:
            parts.append(f"{name_ranks(sorted(self._gave_up))} gave up earlier")
        if not self._waiting[rank]:
            del self._waiting[rank]
            self._gave_up.add(rank)
        release(Timeout(f"the barrier of group {self.name!r} timed out: {', and '.join(parts)}"))

    def _release(self) -> None:
        if self._lost:
            lost = name_ranks(sorted(self._lost))
            error = PeerLost(f"the barrier of group {self.name!r} failed: it has lost {lost}")
        elif len(self._waiting) + len(self._left) >= self.size:
            error = None
        else:
            return
        waiting, self._waiting, self._gave_up = self._waiting, {}, set()
        for calls in waiting.values():
            for release in calls.values():
                release(error)

"""Tracks a group's ranks and runs its barrier. The caller holds the server's lock."""

from collections.abc import Callable
from typing import TypeAlias

from servecore.rpc.context import name_ranks
from servecore.rpc.errors import PeerLost, Timeout
from servecore.rpc.members import Presence

# Replies to one barrier call, with an error or with None for success.
Release: TypeAlias = Callable[[PeerLost | Timeout | None], None]


class Group:
    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.ids: dict[int, int] = {}  # client ids, by rank
        self.present: set[int] = set()
        self.last_ended_at = 0.0  # when one of the group's sessions last ended
        self._left: set[int] = set()
        self._lost: set[int] = set()
        self._waiting: dict[int, dict[int, Release]] = {}  # by rank, then by call id
        self._timed_out: set[int] = set()  # ranks that withdrew from the current barrier

    @property
    def is_finished(self) -> bool:
        return len(self._left) == self.size

    def admit(self, rank: int, size: int) -> None:
        """Prepare for a new client.

        If the group is empty, and the rank was seen before or the size differs, the job has
        restarted. The barrier then expects every rank again.
        """
        if not self.present and (rank in self.ids or size != self.size):
            self.size, self._left, self._lost, self._timed_out = size, set(), set(), set()

    def update(self, rank: int, presence: Presence) -> None:
        for ranks in (self.present, self._left, self._lost, self._timed_out):
            ranks.discard(rank)
        if presence is Presence.JOINED:
            self.present.add(rank)
        elif presence is Presence.LOST:
            self._lost.add(rank)
        else:
            self._left.add(rank)
            self._waiting.pop(rank, None)
        self._release()

    def arrive(self, rank: int, call_id: int, release: Release) -> None:
        """Add a call to the barrier. A rank counts once, however many calls it makes."""
        self._waiting.setdefault(rank, {})[call_id] = release
        self._timed_out.discard(rank)
        self._release()

    def withdraw(self, rank: int, call_id: int) -> None:
        """Fail a barrier call with a Timeout that names the missing ranks."""
        if not (release := self._waiting.get(rank, {}).pop(call_id, None)):
            return
        seen = self._waiting.keys() | self._left | self._timed_out
        parts = []
        if len(seen) < self.size:
            parts.append(f"{name_ranks(r for r in range(self.size) if r not in seen)} did not come")
        if self._timed_out:
            parts.append(f"{name_ranks(sorted(self._timed_out))} gave up earlier")
        if not self._waiting[rank]:
            del self._waiting[rank]
            self._timed_out.add(rank)
        release(Timeout(f"the barrier of group {self.name!r} timed out: {', and '.join(parts)}"))

    def _release(self) -> None:
        """Fail the barrier if a rank is lost, or open it if every rank has arrived or left."""
        if self._lost:
            lost = name_ranks(sorted(self._lost))
            error = PeerLost(f"the barrier of group {self.name!r} failed: it has lost {lost}")
        elif len(self._waiting) + len(self._left) >= self.size:
            error = None
        else:
            return
        waiting, self._waiting, self._timed_out = self._waiting, {}, set()
        for calls in waiting.values():
            for release in calls.values():
                release(error)

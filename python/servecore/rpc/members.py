"""The public records that describe a client to its server."""

import dataclasses
import enum


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """A client, as its server knows it."""

    id: int  # of the (group, rank) pair
    group: str | None  # None if it is in a group of its own
    rank: int
    world_size: int
    key: str | None  # its public key, if the server has keys
    incarnation: int  # tells it from a client that had its place before

    def __str__(self) -> str:
        if self.group is None:
            return f"client {self.id}"
        return f"rank {self.rank} of group {self.group!r}"


class Presence(enum.Enum):
    JOINED = "joined"  # also after LOST, if it comes back
    LOST = "lost"
    LEFT = "left"

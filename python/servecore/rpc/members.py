"""The public records that describe a client to its server."""

import dataclasses
import enum


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Member:
    """A client, as its server knows it."""

    id: int  # identifies the (group, rank) pair, so a client that takes over keeps it
    group: str | None  # None if the client is in a group of its own
    rank: int
    world_size: int
    key: str | None  # the client's public key, if the server has keys
    incarnation: int  # differs from that of every earlier client with the same group and rank

    def __str__(self) -> str:
        if self.group is None:
            return f"client {self.id}"
        return f"rank {self.rank} of group {self.group!r}"


class Presence(enum.Enum):
    """A change in a client's status, as `Server.watch` reports it."""

    JOINED = "joined"  # also follows LOST when the client reconnects
    LOST = "lost"  # it died, failed, stayed disconnected or was taken over
    LEFT = "left"  # it closed cleanly

"""The errors that RPC raises."""

from typing import Any

from servecore.errors import Error


class RemoteError(Error, RuntimeError):
    """A handler raised. `type_name` and `message` are those of its exception."""

    def __init__(self, type_name: str, message: str) -> None:
        super().__init__(f"{type_name}: {message}")
        self.type_name = type_name
        self.message = message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.type_name, self.message), vars(self)


class PeerLost(Error, ConnectionError):
    """The peer, or a group member that a barrier needs, is unreachable, dead or closed."""


class Refused(Error, ConnectionRefusedError):
    """The server rejected this client, or another client has taken over its group and rank."""


class Busy(Error, BlockingIOError):
    """A queue is full. Nothing was done, so it is safe to try again."""


class Timeout(Error, TimeoutError):
    """The deadline passed while the peer was still connected."""

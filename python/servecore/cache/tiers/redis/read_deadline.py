"""A deadline for all the replies of a round trip.

A socket's timeout detects only silence. This also catches a server whose replies trickle in.
"""

import functools
import socket
import time
from typing import Any

_TIMEOUTS_PER_ROUND_TRIP = 4
_MIN_BYTES_PER_SECOND = 5e6


class DeadlineSocket:
    """A socket whose reads share a deadline. Each byte received extends the deadline slightly."""

    def __init__(self, wrapped: socket.socket, timeout: float) -> None:
        self._wrapped, self._allowance = wrapped, _TIMEOUTS_PER_ROUND_TRIP * timeout
        self.sendall = wrapped.sendall
        self.begin(0)

    def begin(self, work_bytes: int) -> None:
        """Set the deadline for the replies to a request. A larger request is given more time."""
        self._deadline = time.monotonic() + self._allowance + work_bytes / _MIN_BYTES_PER_SECOND

    def recv(self, *args: Any) -> bytes:
        self._check()
        data = self._wrapped.recv(*args)
        self._deadline += len(data) / _MIN_BYTES_PER_SECOND
        return data

    def recv_into(self, *args: Any) -> int:
        self._check()
        count = self._wrapped.recv_into(*args)
        self._deadline += count / _MIN_BYTES_PER_SECOND
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def _check(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError


@functools.cache
def with_read_deadline(connection_class: Any) -> Any:
    """Return a subclass of a redis-py connection class whose `_sock` is a DeadlineSocket."""

    def connect(self: Any) -> DeadlineSocket:
        return DeadlineSocket(connection_class._connect(self), self.socket_timeout)

    return type(connection_class.__name__, (connection_class,), {"_connect": connect})

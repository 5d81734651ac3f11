"""Gives up on a server that answers slowly, yet is never silent for a whole timeout."""

import functools
import socket
import time
from typing import Any

_TIMEOUTS_PER_EXCHANGE = 4
_SLOWEST_BYTES_PER_SECOND = 5e6


class PacedSocket:
    """Reading has a deadline, which each byte that arrives puts off a little."""

    def __init__(self, wrapped: socket.socket, timeout: float) -> None:
        self._wrapped, self._allowance = wrapped, _TIMEOUTS_PER_EXCHANGE * timeout
        self.sendall = wrapped.sendall
        self.begin(0)

    def begin(self, work_bytes: int) -> None:
        """Start the clock for the replies to this much work."""
        self._deadline = time.monotonic() + self._allowance + work_bytes / _SLOWEST_BYTES_PER_SECOND

    def recv(self, *args: Any) -> bytes:
        self._check()
        data = self._wrapped.recv(*args)
        self._deadline += len(data) / _SLOWEST_BYTES_PER_SECOND
        return data

    def recv_into(self, *args: Any) -> int:
        self._check()
        count = self._wrapped.recv_into(*args)
        self._deadline += count / _SLOWEST_BYTES_PER_SECOND
        return count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def _check(self) -> None:
        if time.monotonic() > self._deadline:
            raise TimeoutError


@functools.cache
def paced(connection_class: Any) -> Any:
    """Return a redis-py connection class like this one, whose `_sock` is a PacedSocket."""

    def connect(self: Any) -> PacedSocket:
        return PacedSocket(connection_class._connect(self), self.socket_timeout)

    return type(connection_class.__name__, (connection_class,), {"_connect": connect})

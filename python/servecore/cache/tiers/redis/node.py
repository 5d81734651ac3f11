"""One Redis server: its connections, its circuit breaker, and a round trip to it."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import redis
from redis.exceptions import AskError, MovedError

from servecore.cache.tiers.redis.read_deadline import with_read_deadline
from servecore.cache.tiers.redis.settings import describe_address

Command = tuple[bytes, ...]  # a command's key, if it has one, is its second element

log = logging.getLogger("servecore.remote")

_MAX_IDLE_CONNECTIONS = 16
_SEND_BYTES = 1 << 20  # sends are split up, because a socket's timeout covers one whole send
_BYTES_PER_COMMAND = 500  # for the read deadline, a command counts as this many bytes of work
_QUIET_SECONDS = 60  # a warning is logged again only after this long without that fault


class Node:
    def __init__(self, options: dict[str, Any]) -> None:
        self.address = describe_address(options)
        self.is_failing = False  # the circuit breaker is open, so requests skip this node
        self._options = dict(options)
        self._connection_class = with_read_deadline(self._options.pop("connection_class"))
        self._idle: collections.deque[Any] = collections.deque(maxlen=_MAX_IDLE_CONNECTIONS)
        self._last_fault_at: dict[str, float] = {}
        self._should_log_recovery = False

    def fail(self, error: Exception) -> None:
        """Open the circuit breaker."""
        was_healthy, self.is_failing = not self.is_failing, True
        self.disconnect()
        if was_healthy and self.warn("is failing, and is left alone until it recovers", error):
            self._should_log_recovery = True

    def warn(self, what: str, error: Exception) -> bool:
        """Log a fault, unless it is a repeat. Returns whether it was logged."""
        last, self._last_fault_at[what] = self._last_fault_at.get(what, -math.inf), time.monotonic()
        if is_new := time.monotonic() - last > _QUIET_SECONDS:
            log.warning("the remote cache at %s %s: %s", self.address, what, self.describe(error))
        return is_new

    def describe(self, error: Exception) -> str:
        """Return an error's text without the password, which a server may have quoted."""
        text, password = str(error).partition(", with args")[0], self._options.get("password")
        return text.replace(password, "***") if password else text

    def probe(self) -> None:
        """Close the circuit breaker if the server answers a PING."""
        if RoundTrip(self, [(b"PING",)]).replies() is not None:
            self.is_failing = False
            if self._should_log_recovery:
                self._should_log_recovery = False
                log.info("the remote cache at %s has recovered", self.address)

    def take_connection(self) -> tuple[Any, bool]:
        """Return a connection, and whether it came from the pool of idle connections."""
        try:
            return self._idle.pop(), True
        except IndexError:
            connection = self._connection_class(**self._options)
        # redis-py 5.0 loses this option on a Unix socket, which would then wait for ever.
        connection.socket_timeout = self._options["socket_timeout"]
        return connection, False

    def release_connection(self, connection: Any) -> None:
        self._idle.append(connection)

    def disconnect(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().disconnect()  # in a forked child, the parent's stays open


class RoundTrip:
    """Pipelined commands to one node. Creating it sends them, so nodes can work in parallel."""

    def __init__(self, node: Node, commands: Sequence[Command], *, may_retry: bool = True) -> None:
        self._node, self._commands, self._may_retry = node, commands, may_retry
        self._error: Exception | None = None
        self._was_pooled = False
        packed = b"".join([_pack(command) for command in commands])
        self._work_bytes = len(packed) + _BYTES_PER_COMMAND * len(commands)
        try:
            self._connection, self._was_pooled = node.take_connection()
            self._connection.send_packed_command(_pieces(packed), False)
        except Exception as error:
            self._error = error

    def replies(self) -> list[Any] | None:
        """Return a reply or a ResponseError for each command, or None if the node has failed."""
        if self._error is None:
            try:
                return self._read()
            except Exception as error:  # nothing that a server sends may fail the user's request
                self._error = error
        # The server may only have closed an idle connection, so retry once on a new one.
        if self._was_pooled and self._may_retry and isinstance(self._error, redis.ConnectionError):
            self._node.disconnect()
            return RoundTrip(self._node, self._commands, may_retry=False).replies()
        self._node.fail(self._error)
        return None

    def _read(self) -> list[Any]:
        replies, read = [], self._connection.read_response
        self._connection._sock.begin(self._work_bytes)
        for _ in self._commands:
            try:
                reply = read()
            except redis.ReadOnlyError:  # after a failover, reconnecting may reach the new primary
                raise
            except redis.ResponseError as error:
                reply = _as_reply(error)
            replies.append(reply)
        self._node.release_connection(self._connection)
        return replies


def _as_reply(error: Exception) -> Exception:
    """Turn ASK and MOVED into their own error classes, which older redis-py releases do not do."""
    code, _, target = str(error).partition(" ")
    kind = {"ASK": AskError, "MOVED": MovedError}.get(code)
    return kind(target) if kind else error.with_traceback(None)


def _pack(command: Command) -> bytes:
    if len(command) == 2:
        return b"*2\r\n$%d\r\n%b\r\n$%d\r\n%b\r\n" % (
            len(command[0]),
            command[0],
            len(command[1]),
            command[1],
        )
    parts = [b"$%d\r\n%b\r\n" % (len(part), part) for part in command]
    return b"".join([b"*%d\r\n" % len(command), *parts])


def _pieces(packed: bytes) -> list[Any]:
    if len(packed) <= _SEND_BYTES:
        return [packed]
    view = memoryview(packed)
    return [view[start : start + _SEND_BYTES] for start in range(0, len(view), _SEND_BYTES)]

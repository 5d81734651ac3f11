"""One server: its connections, and the circuit breaker that keeps requests away when it fails."""

import collections
import contextlib
import logging
import math
import time
from collections.abc import Sequence
from typing import Any

import redis
from redis.exceptions import AskError, MovedError

from servecore.cache.tiers.redis.pacing import paced
from servecore.cache.tiers.redis.settings import describe_address

Command = tuple[bytes, ...]  # its key, if it has one, comes second

log = logging.getLogger("servecore.remote")

_IDLE_CONNECTIONS = 16
_SEND_BYTES = 1 << 20  # a socket's timeout covers one whole send
_BYTES_PER_COMMAND = 500  # that take the server as long as a command does
_QUIET_SECONDS = 60  # after a warning, for a server that keeps failing and recovering


class Node:
    def __init__(self, options: dict[str, Any]) -> None:
        self.address = describe_address(options)
        self.is_failing = False  # the breaker is open
        self._options = dict(options)
        self._connection_class = paced(self._options.pop("connection_class"))
        self._idle: collections.deque[Any] = collections.deque(maxlen=_IDLE_CONNECTIONS)
        self._warned_at: dict[str, float] = {}
        self._owes_good_news = False

    def fail(self, error: Exception) -> None:
        was_healthy, self.is_failing = not self.is_failing, True
        self.disconnect()
        if was_healthy and self.warn("is failing, and is left alone until it recovers", error):
            self._owes_good_news = True

    def warn(self, what: str, error: Exception) -> bool:
        """Log a fault, unless it is a repeat. Returns whether it was logged."""
        last, self._warned_at[what] = self._warned_at.get(what, -math.inf), time.monotonic()
        if is_news := time.monotonic() - last > _QUIET_SECONDS:
            log.warning("the remote cache at %s %s: %s", self.address, what, self.describe(error))
        return is_news

    def describe(self, error: Exception) -> str:
        """A server may quote the command that it refuses, and so the password or its start."""
        text, password = str(error).partition(", with args")[0], self._options.get("password")
        return text.replace(password, "***") if password else text

    def probe(self) -> None:
        """Close the breaker if the server answers."""
        if Exchange(self, [(b"PING",)]).replies() is not None:
            self.is_failing = False
            if self._owes_good_news:
                self._owes_good_news = False
                log.info("the remote cache at %s has recovered", self.address)

    def take_connection(self) -> tuple[Any, bool]:
        """Return a connection, and whether it was used before."""
        try:
            return self._idle.pop(), True
        except IndexError:
            connection = self._connection_class(**self._options)
        # redis-py 5.0 loses this option on a Unix socket, which would then wait for ever.
        connection.socket_timeout = self._options["socket_timeout"]
        return connection, False

    def give_back(self, connection: Any) -> None:
        self._idle.append(connection)

    def disconnect(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle.pop().disconnect()  # in a forked child, this spares the parent's


class Exchange:
    """One round trip. It is sent at once, so that several nodes can work at the same time."""

    def __init__(self, node: Node, commands: Sequence[Command], *, may_repeat: bool = True) -> None:
        self._node, self._commands, self._may_repeat = node, commands, may_repeat
        self._error: Exception | None = None
        self._was_used = False
        packed = b"".join([_pack(command) for command in commands])
        self._work_bytes = len(packed) + _BYTES_PER_COMMAND * len(commands)
        try:
            self._connection, self._was_used = node.take_connection()
            self._connection.send_packed_command(_pieces(packed), False)
        except Exception as error:
            self._error = error

    def replies(self) -> list[Any] | None:
        """Return a reply or a ResponseError for each command, or None if the node has failed."""
        if self._error is None:
            try:
                return self._read()
            except Exception as error:  # whatever a server sends, the request goes on
                self._error = error
        # The server may just have closed a connection that lay idle.
        if self._was_used and self._may_repeat and isinstance(self._error, redis.ConnectionError):
            self._node.disconnect()
            return Exchange(self._node, self._commands, may_repeat=False).replies()
        self._node.fail(self._error)
        return None

    def _read(self) -> list[Any]:
        replies, read = [], self._connection.read_response
        self._connection._sock.begin(self._work_bytes)
        for _ in self._commands:
            try:
                reply = read()
            except redis.ReadOnlyError:  # after a failover, the name may lead to another server
                raise
            except redis.ResponseError as error:
                reply = _as_reply(error)
            replies.append(reply)
        self._node.give_back(self._connection)
        return replies


def _as_reply(error: Exception) -> Exception:
    """Older releases of redis-py recognize a redirection only in their own cluster client."""
    code, _, place = str(error).partition(" ")
    kind = {"ASK": AskError, "MOVED": MovedError}.get(code)
    return kind(place) if kind else error.with_traceback(None)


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

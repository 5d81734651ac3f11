"""The queue behind `recv`: one-way messages that have arrived, and peers that were lost."""

import dataclasses
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from servecore.rpc.errors import PeerLost
from servecore.rpc.transport import wire

_MAX_LOST_PEERS = 1024


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    """A one-way message, as `recv` returns it."""

    value: Any
    sender: int  # a client's id, or a server's index in `Client.servers`


class Inbox:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._messages: deque[tuple[int, wire.Received, Callable[[], None]]] = deque()
        self._lost: dict[int, str] = {}  # the error message for each lost sender
        self._closed: Exception | None = None

    def __len__(self) -> int:
        return len(self._messages)

    def add(self, sender: int, payload: wire.Received, on_read: Callable[[], None]) -> None:
        """Queue a message. `take` calls `on_read` when it removes the message."""
        with self._changed:
            self._messages.append((sender, payload, on_read))
            self._changed.notify()

    def mark_lost(self, sender: int, why: str) -> None:
        with self._changed:
            self._lost[sender] = why
            if len(self._lost) > _MAX_LOST_PEERS:
                del self._lost[next(iter(self._lost))]
            self._changed.notify()

    def clear_lost(self, sender: int) -> None:
        with self._changed:
            self._lost.pop(sender, None)

    def close(self, error: Exception) -> None:
        with self._changed:
            self._closed = self._closed or error
            self._changed.notify_all()

    def take(self, timeout: float) -> Message | None:
        """Return the next message, or None after the timeout.

        Once no message is left, raise the error given to `close`, or PeerLost once for each lost
        sender.
        """
        with self._changed:
            if not self._changed.wait_for(
                lambda: self._messages or self._lost or self._closed, timeout
            ):
                return None
            if not self._messages:
                if self._closed:
                    raise type(self._closed)(*self._closed.args)
                raise PeerLost(self._lost.pop(next(iter(self._lost))))
            sender, payload, on_read = self._messages.popleft()
        on_read()
        return Message(value=wire.unpack(payload), sender=sender)

"""Delivers each message once and in order, over a series of connections.

Both ends have one. It keeps what it has sent until that is acknowledged, and sends the rest again
on the next connection. It does no I/O and takes no lock: its owner holds one around every method,
and runs `later` after releasing it.
"""

import contextlib
import dataclasses
import itertools
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from servecore.errors import InvalidRequest
from servecore.rpc.errors import Busy
from servecore.rpc.transport import wire
from servecore.rpc.transport.futures import Outcome
from servecore.rpc.transport.wire import HEADER, Packed, Received, Violation

Later: TypeAlias = deque[Callable[[], object]]
Emit: TypeAlias = Callable[[list[Any]], object]  # sends the parts of one ZeroMQ message

_PROMPT_ACK_BYTES = 4 << 20  # A smaller payload can stay in its sender a while longer.


def run_later(later: Later) -> None:
    """Requires: an action that is interrupted can run again."""
    while later:
        action = None
        try:
            action = later.popleft()
            action()
        except IndexError:
            if action:  # Otherwise another thread took it.
                raise
        except KeyboardInterrupt:
            if action:
                later.appendleft(action)
            raise


@dataclasses.dataclass(slots=True, eq=False)
class Outgoing:
    kind: int
    call: int
    payload: Packed | None  # None once it is acknowledged or given up
    future: Outcome | None = None
    what: str = ""  # names it in an error
    made: float = 0.0
    deadline: float = 0.0
    sequence: int = 0  # given when it is first sent
    seal: bytearray | None = None
    direct: bool = False  # it went to a server in this process, and not through the channel


class Channel:
    def __init__(
        self,
        queue_size: int,
        max_message: int,
        deliver: Callable[[int, int, Received], None],
        later: Later,
    ) -> None:
        self.queue_size, self.max_message = queue_size, max_message
        self.open: dict[int, Outgoing] = {}  # those whose futures wait
        self.emit: Emit | None = None  # None between connections
        self._deliver, self._later = deliver, later
        self._calls = itertools.count(1)
        self._backlog: deque[Outgoing] = deque()
        self._queued_messages = 0  # in the backlog
        self.restart()

    def restart(self) -> None:
        """Start again with a peer that knows nothing. What was never sent still will be."""
        self.unacknowledged: deque[Outgoing] = deque()
        self.era = object()
        self.received = self._sent = self._told = 0
        self._messages_sent = self._credited = self._messages_received = self._freed = 0
        self.detach()

    def detach(self) -> None:
        self.emit = None
        self.room: wire.Chunk | None = None  # what is still to be filled of a large payload
        self._filling: tuple[int, int, wire.Chunk] | None = None
        self._owes_ack = False

    def attach(self, emit: Emit, received: int) -> None:
        """Carry on over a new connection, with a peer that has had `received` messages."""
        self.detach()
        self._acknowledged(received)
        self.emit = emit
        for item in self.unacknowledged:
            self._transmit(item)
        self.acknowledge()
        self._flush()

    def watch(self, kind: int, future: Outcome, what: str, timeout: float) -> Outgoing:
        """Make a request or message for `post`, or raise Busy."""
        unread = self._queued_messages + self._messages_sent - self._credited
        if len(self.open) >= self.queue_size or (
            kind == wire.MESSAGE and unread >= self.queue_size
        ):
            raise Busy(f"no room for {what}: its queue of {self.queue_size} is full")
        if len(self.unacknowledged) + len(self._backlog) >= 4 * self.queue_size:
            raise Busy(f"no room for {what}: too much that timed out is not yet acknowledged")
        now, call = time.monotonic(), next(self._calls)
        item = self.open[call] = Outgoing(kind, call, None, future, what, now, now + timeout)
        return item

    def post(self, item: Outgoing) -> None:
        is_simple = type(item.payload) is bytes and len(item.payload) <= self.max_message
        if self.emit and is_simple and not self._backlog and item.kind != wire.MESSAGE:
            self._dispatch(item)
            return
        self._queued_messages += item.kind == wire.MESSAGE
        self._backlog.append(item)
        self._flush()

    def too_large(self, packed: Packed, what: str) -> InvalidRequest | None:
        if (size := wire.size_of(packed)) <= self.max_message:
            return None
        return InvalidRequest(
            f"{what} has {size:,} bytes, and the server's max_message is {self.max_message:,}"
        )

    def fail(self, item: Outgoing, error: Exception) -> None:
        """Give up on an item, so that it is not sent again."""
        if item.seal:
            item.seal[0] = 0
        if self.open.pop(item.call, None) and item.future:
            self._later.append(partial(_complete, item.future, None, error))
        if not item.sequence and item.payload is not None:
            with contextlib.suppress(ValueError):
                self._backlog.remove(item)
                self._queued_messages -= item.kind == wire.MESSAGE
        item.payload = None

    def answer(self, kind: int, call: int, payload: Received) -> None:
        if (item := self.open.pop(call, None)) and item.future:
            self._later.append(partial(_resolve, item.future, kind, payload))

    def free(self, era: object) -> None:
        """Give back the credit for a message that has been read."""
        if era is self.era:
            self._freed += 1
            self.acknowledge()

    def acknowledge(self) -> None:
        if self.emit:
            self._told, self._owes_ack = self.received, False
            self.emit([HEADER.pack(wire.ACK, 0, self.received, self._freed, 0, 0)])

    def settle(self, *, lazily: bool = True) -> None:
        """Acknowledge what the peer waits to hear of, or with `lazily=False`, everything."""
        if self._owes_ack or (not lazily and self._told != self.received):
            self.acknowledge()

    def take(self, frame: bytes) -> None:
        """Read a frame that starts with a header."""
        if len(frame) < HEADER.size:
            raise Violation("a frame is shorter than a header")
        kind, sequence, received, freed, call, size = HEADER.unpack_from(frame)
        self._acknowledged(received)
        if freed != self._credited:
            if not self._credited < freed <= self._messages_sent:
                raise Violation("it gave credit for messages that were not sent")
            self._credited = freed
            self._flush()
        if kind == wire.ACK:
            return
        if sequence != self.received + 1:
            raise Violation(f"message {sequence} came after message {self.received}")
        limit = wire.ERROR_BYTES if kind in (wire.ERROR, wire.FAULT) else self.max_message
        if size > limit:
            raise Violation(f"a message has {size:,} bytes, and the limit is {limit:,}")
        if size == len(frame) - HEADER.size:
            self._arrived(kind, call, memoryview(frame)[HEADER.size :])
        elif len(frame) == HEADER.size:
            try:
                self.room = wire.allocate(size + len(wire.SEAL))
            except (MemoryError, ValueError, OverflowError):
                raise Violation(f"there is no memory for a message of {size:,} bytes") from None
            self._filling = kind, call, self.room
        else:
            raise Violation("a message is not as long as its header says")

    def filled(self, size: int) -> None:
        """Note that a chunk of this size was read into `room`."""
        assert self.room is not None
        if not 0 < size <= len(self.room):
            raise Violation("a message is not as long as its header says")
        self.room = self.room[size:]
        if self._filling and not len(self.room):
            (kind, call, sealed), self._filling, self.room = self._filling, None, None
            self._owes_ack |= len(sealed) >= _PROMPT_ACK_BYTES
            if sealed[-1]:
                self._arrived(kind, call, sealed[:-1])
            else:
                self._arrived(wire.SKIP, kind, b"")

    def _arrived(self, kind: int, call: int, payload: Received) -> None:
        self.received += 1
        if wire.RESULT <= kind <= wire.FAULT:
            self.answer(kind, call, payload)
            return
        if kind == wire.MESSAGE or (kind == wire.SKIP and call == wire.MESSAGE):
            self._messages_received += 1
            self._freed += kind == wire.SKIP
            self._owes_ack = True
            if self._messages_received - self._freed > self.queue_size:
                raise Violation("it sent more messages than it had credit for")
        if kind != wire.SKIP:
            self._deliver(kind, call, payload)

    def _acknowledged(self, received: int) -> None:
        if received > self._sent:
            raise Violation("it acknowledged a message that was not sent")
        waiting = self.unacknowledged
        while waiting and waiting[0].sequence <= received:
            item = waiting.popleft()
            item.payload = None
            if item.kind in (wire.MESSAGE, wire.BYE) and item.future and item.call in self.open:
                del self.open[item.call]
                self._later.append(partial(_complete, item.future, None, None))

    def _flush(self) -> None:
        while self._backlog and self.emit:
            item = self._backlog[0]
            is_message = item.kind == wire.MESSAGE
            if is_message and self._messages_sent - self._credited >= self.queue_size:
                return
            assert item.payload is not None
            if item.future and (error := self.too_large(item.payload, item.what)):
                self.fail(item, error)
                continue
            self._backlog.popleft()
            self._queued_messages -= is_message
            self._messages_sent += is_message
            self._dispatch(item)

    def _dispatch(self, item: Outgoing) -> None:
        item.sequence = self._sent = self._sent + 1
        self.unacknowledged.append(item)
        self._transmit(item)

    def _transmit(self, item: Outgoing) -> None:
        if not (emit := self.emit):
            return
        kind, call, payload = item.kind, item.call, item.payload
        if payload is None:
            kind, call, payload = wire.SKIP, item.kind, b""
        self._told, self._owes_ack = self.received, False
        size = len(payload) if type(payload) is bytes else wire.size_of(payload)
        header = HEADER.pack(kind, item.sequence, self.received, self._freed, call, size)
        if isinstance(payload, bytes):
            emit([header + payload])
            return
        parts: list[Any] = [header]
        gathered = 0
        for piece in payload:
            for start in range(0, len(piece), wire.CHUNK_BYTES):
                if gathered >= wire.CHUNK_BYTES:
                    emit(parts)
                    parts, gathered = [], 0
                parts.append(chunk := piece[start : start + wire.CHUNK_BYTES])
                gathered += len(chunk)
        if item.future and not item.seal:  # An answer's tensors never change.
            item.seal = bytearray(wire.SEAL)
        emit([*parts, item.seal or wire.SEAL])


def _resolve(future: Outcome, kind: int, payload: Received) -> None:
    value, error = None, None
    try:
        if kind == wire.RESULT:
            value = wire.unpack(payload)
        else:
            error = wire.unpack_error(kind, payload)
    except InvalidRequest as unreadable:
        error = unreadable
    _complete(future, value, error)


def _complete(future: Outcome, value: object, error: Exception | None) -> None:
    if future.is_done:
        return
    if error:
        future.set_exception(error)
    else:
        future.set_result(value)

"""A client's connection to one server, which it makes again whenever it breaks.

Each connection has a socket of its own, so that nothing queued for one leaks into the next. The
driver's lock is held around every method but `is_worth_waiting_for`.
"""

import dataclasses
import os
import struct
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from servecore.rpc import addresses
from servecore.rpc.client.io_loop import Driver
from servecore.rpc.errors import PeerLost, Refused, Timeout
from servecore.rpc.transport import process, sockets, wire
from servecore.rpc.transport.channel import Channel, Outgoing
from servecore.rpc.transport.futures import Blocking
from servecore.rpc.transport.inbox import Inbox
from servecore.rpc.transport.keys import Keys
from servecore.rpc.transport.sockets import NO_WAIT, Socket, zmq

_QUEUE_SIZE = 1024  # until the server has named its own
_HANDSHAKE_FAILED = zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
_EVENTS = zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED | zmq.EVENT_HANDSHAKE_FAILED_AUTH


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    group: str | None
    rank: int
    world_size: int
    takeover: bool
    keys: Keys | None
    shortcuts: bool
    peer_timeout: float


class Link:
    def __init__(
        self,
        index: int,
        address: str,
        server_key: str | None,
        settings: Settings,
        driver: Driver,
        inbox: Inbox,
    ) -> None:
        self.address, self.token = address, os.urandom(16).hex()
        self.channel = Channel(_QUEUE_SIZE, 1 << 62, self._deliver, driver.later)
        self.id: int | None = None
        self.direct: process.Direct | None = None
        self.refusal = ""
        self.has_tried = False  # its first attempt has come to an end, good or bad
        self._index, self._server_key, self._settings = index, server_key, settings
        self._driver, self._inbox = driver, inbox
        self._pair: tuple[Socket, Socket] | None = None  # a socket and its monitor
        self._endpoint, self._era, self._hint = address, "", ""
        self._attempt = 0
        self._may_redirect = settings.shortcuts
        self._cut_at: float | None = None  # set while a server that we knew is out of reach
        self._is_reported = False

    @property
    def is_up(self) -> bool:
        return self.channel.emit is not None

    def absence(self) -> str:
        return f"the server at {self.address} cannot be reached{self._hint}"

    def dial(self, endpoint: str = "") -> None:
        self.hang_up()
        self._endpoint, settings = endpoint or self.address, self._settings
        self._attempt += 1
        socket = sockets.open_socket(self._driver.context, zmq.DEALER, settings.peer_timeout)
        socket.reconnect_ivl, socket.reconnect_ivl_max = 10, 200
        socket.ipv6 = "[" in self._endpoint
        if settings.keys and self._server_key:
            socket.curve_publickey = settings.keys.public.encode()
            socket.curve_secretkey = settings.keys.secret.encode()
            socket.curve_serverkey = self._server_key.encode()
        monitor = socket.get_monitor_socket(
            _EVENTS | _HANDSHAKE_FAILED, f"inproc://{self.token}-{self._attempt}"
        )
        self._pair = socket, monitor
        self._driver.listen(socket, self.drain)
        self._driver.listen(monitor, self._read_events)
        socket.connect(self._endpoint)
        near = [addresses.host_token(), addresses.split(self.address)[1]]
        hello = wire.greeting(
            token=self.token,
            attempt=self._attempt,
            era=self._era,
            received=self.channel.received,
            group=settings.group,
            rank=settings.rank,
            world_size=settings.world_size,
            takeover=settings.takeover and self.id is None,
            near=near if settings.shortcuts else None,
            redirect=self._may_redirect and not endpoint,
        )
        socket.send(hello, NO_WAIT)
        self._driver.revisit()

    def hang_up(self) -> None:
        if self.is_up:
            self._cut_at = time.monotonic()
        self.channel.detach()
        self.direct = None
        if pair := self._pair:
            self._pair = None
            for socket in pair:
                self._driver.ignore(socket)
            pair[0].disable_monitor()
            for socket in pair:
                socket.close(linger=0)

    def drain(self) -> bool:
        """Read what has arrived. Returns True if there may be more."""
        try:
            for _ in range(sockets.FRAMES_A_TURN):
                if not self._pair or not sockets.is_readable(socket := self._pair[0]):
                    return False
                if not self.channel.emit:
                    sockets.widen_ipc(first := sockets.read_greeting(socket))
                    self._greeted(socket, wire.read_greeting(first.buffer))
                elif (frame := sockets.read_message(socket, self.channel)) is not None:
                    if frame.startswith(wire.MAGIC):
                        self._greeted(socket, wire.read_greeting(frame))
                    else:
                        self.channel.take(frame)
                self.channel.settle()
        except wire.Violation as violation:
            self._refuse(f"the server at {self.address} broke the protocol: {violation}")
        return True

    def tick(self, now: float) -> None:
        if not self._pair and not self.refusal:
            self.dial()
        self.channel.settle(lazily=False)
        patience, cut_at = self._settings.peer_timeout, self._cut_at
        for item in list(self.channel.open.values()):
            if item.deadline <= now or (cut_at and now - max(cut_at, item.made) >= patience):
                self.give_up(item)
        if cut_at and now - cut_at >= patience and not self._is_reported:
            self._is_reported = True
            self._inbox.lose(self._index, self.absence())

    def post(self, item: Outgoing, packed: wire.Packed) -> None:
        if item.call in self.channel.open:
            item.payload, item.direct = packed, False
            self.channel.post(item)

    def withdraw(self, barrier: Outgoing) -> None:
        if barrier.sequence:
            self.channel.post(Outgoing(wire.WITHDRAW, barrier.call, b""))
        if not self.is_up:
            self.give_up(barrier)

    def say_goodbye(self, has_failed: bool) -> Blocking:
        """Return what is done when the server has had all that was sent."""
        farewell = Blocking()
        item = Outgoing(wire.BYE, 0, None, farewell, "a farewell", time.monotonic(), float("inf"))
        self.channel.open[item.call] = item
        self.post(item, b"failed" if has_failed else b"")
        return farewell

    def is_worth_waiting_for(self) -> bool:
        with self._driver.lock:
            has_mail = any(item.kind == wire.MESSAGE for item in self.channel.open.values())
            is_redialling = self._cut_at is not None and time.monotonic() - self._cut_at < 0.2
            return not self.refusal and (
                self.is_up or has_mail or not self.has_tried or (is_redialling and bool(self._era))
            )

    def give_up(self, item: Outgoing) -> None:
        if item.call not in self.channel.open:
            return
        waited = f"{time.monotonic() - item.made:.3g} s"
        error: Exception
        if self.is_up:
            error = Timeout(f"the server at {self.address} did not answer {item.what} in {waited}")
        else:
            outcome = (
                "its outcome is unknown" if item.sequence or item.direct else "it was not sent"
            )
            error = PeerLost(f"{self.absence()}. After {waited}, {item.what} failed: {outcome}")
        is_under_way = item.sequence and isinstance(item.payload, list)
        self.channel.fail(item, error)
        if is_under_way and self.is_up:  # The rest of it would hold up what comes next.
            self.dial()

    def fail_all(self, error: Callable[[Outgoing], Exception | None]) -> None:
        for item in list(self.channel.open.values()):
            if failure := error(item):
                self.channel.fail(item, failure)

    def _read_events(self) -> bool:
        while (pair := self._pair) and sockets.is_readable(pair[1]):
            event, _ = struct.unpack("=HI", pair[1].recv_multipart()[0])
            if event == zmq.EVENT_HANDSHAKE_FAILED_AUTH:
                self._refuse(f"the server at {self.address} does not allow this client's key")
            elif event & _HANDSHAKE_FAILED:
                if self.id is None:
                    self._hint = " (a handshake failed: check that both ends have the right keys)"
            elif event == zmq.EVENT_DISCONNECTED:
                while self._pair is pair and self.drain():  # its last words
                    pass
                if self._pair is pair:
                    self.has_tried = True
                    self.dial() if self.is_up else self.hang_up()  # or else the next tick dials
            elif self._endpoint != self.address:
                self._may_redirect = False
                self.dial()
            else:
                self.has_tried = True
        return False

    def _greeted(self, socket: Socket, fields: dict[str, Any] | None) -> None:
        match fields:
            case {"refused": str(why)}:
                self._refuse(f"the server at {self.address} refused this client: {why}")
            case {"closed": True}:
                self._forget_session("closed")
                self.hang_up()
            case {"redirect": str(endpoint)} if endpoint.startswith("ipc://@servecore-"):
                self.dial(endpoint)
            case {
                "version": wire.VERSION,
                "era": str(era),
                "id": int(id),
                "received": int(received),
                "queue_size": int(queue_size),
                "max_message": int(max_message),
                "near": str(near),
            }:
                if self._era and era != self._era:
                    self._forget_session("restarted, or gave this client up")
                elif self._era:
                    self._inbox.regain(self._index)
                self._era, self.id, self._hint, self.has_tried = era, id, "", True
                self._cut_at, self._is_reported = None, False
                self._may_redirect = self._settings.shortcuts
                self.channel.queue_size, self.channel.max_message = queue_size, max_message
                self.direct = process.direct.get(near)
                self.channel.attach(partial(sockets.send_message, socket), received)
            case _:
                raise wire.Violation("its greeting is malformed")

    def _forget_session(self, event: str) -> None:
        what = f"the server at {self.address} {event}"
        self.fail_all(
            lambda item: (
                PeerLost(f"{what}, so the outcome of {item.what} is unknown")
                if item.sequence or item.direct
                else None
            )
        )
        if self.is_up:
            self._cut_at = time.monotonic()
        self.channel.restart()
        self._era, self._is_reported = "", True
        self._inbox.lose(self._index, what)

    def _refuse(self, why: str) -> None:
        self.refusal, self.has_tried = why, True
        self.hang_up()
        self.fail_all(lambda _: Refused(why))
        self._inbox.close(Refused(why))

    def _deliver(self, kind: int, call: int, payload: wire.Received) -> None:
        if kind != wire.MESSAGE:
            raise wire.Violation(f"a client cannot take a message of kind {kind}")
        era = self.channel.era
        self._inbox.add(
            self._index, payload, lambda: self._driver.use(lambda: self.channel.free(era))
        )

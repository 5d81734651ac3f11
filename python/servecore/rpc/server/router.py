"""The server's socket: greets connections, and joins each to its session's channel.

The server's lock is held around every method.
"""

import contextlib
import logging
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from servecore.rpc import addresses
from servecore.rpc.errors import PeerLost, Refused, Timeout
from servecore.rpc.members import Member, Presence
from servecore.rpc.server.sessions import Hello, Roster, Session
from servecore.rpc.transport import sockets, wire
from servecore.rpc.transport.channel import Channel, Later
from servecore.rpc.transport.sockets import NO_WAIT, Socket, zmq

_log = logging.getLogger("servecore.rpc")


class Switchboard:
    def __init__(
        self,
        socket: Socket,
        *,
        address: str,
        shortcut: str,
        has_keys: bool,
        queue_size: int,
        max_message: int,
        max_clients: int,
        peer_timeout: float,
        later: Later,
        deliver: Callable[[Session, int, int, wire.Received], None],
        on_presence: Callable[[Member, Presence], None],
    ) -> None:
        self.socket = socket
        self.roster = Roster(
            peer_timeout=peer_timeout,
            max_clients=max_clients,
            on_presence=on_presence,
            probe=lambda session: session.channel.acknowledge(),
            dismiss=self._dismiss,
        )
        self._routes: dict[bytes, Session] = {}
        self._near = [addresses.host_token(), addresses.split(address)[1]]
        self._shortcut, self._has_keys = shortcut, has_keys
        self._queue_size, self._max_message = queue_size, max_message
        self._later, self._deliver = later, deliver
        self._probe_every, self._probed = min(peer_timeout / 20, 0.5), 0.0

    def drain(self) -> bool:
        """Read what has arrived. Returns True if there may be more."""
        socket = self.socket
        for _ in range(sockets.FRAMES_A_TURN):
            if not sockets.is_readable(socket):
                return False
            route = socket.recv(NO_WAIT)
            session = self._routes.get(route)
            try:
                if not session:
                    self._greet(route, sockets.read_greeting(socket))
                    continue
                if (frame := sockets.read_message(socket, session.channel)) is not None:
                    session.channel.take(frame)
                session.channel.settle()
                if len(session.channel.unacknowledged) > 16 * self._queue_size + 64:
                    raise wire.Violation("it does not acknowledge its answers")
            except wire.Violation as violation:
                if (session := self._routes.get(route)) and not session.has_ended:
                    _log.warning("dropped %s: %s", session.member, violation)
                    self.roster.fence(session, f"it broke the protocol: {violation}")
        return True

    def tick(self, now: float) -> None:
        if now - self._probed >= self._probe_every:
            self._probed = now
            for session in list(self._routes.values()):
                session.channel.acknowledge()  # a connection shows that it is gone when written to
        self.roster.tick(now)
        for session in self.roster.sessions.values():
            for item in [item for item in session.channel.open.values() if item.deadline <= now]:
                error = Timeout if session.route else PeerLost
                session.channel.fail(item, error(f"{item.what} was not acknowledged in time"))

    def close(self) -> None:
        for session in list(self.roster.sessions.values()):
            if session.route:
                self._tell(session.route, closed=True)
            self._cut(session)
            for item in list(session.channel.open.values()):
                session.channel.fail(
                    item, PeerLost(f"the server closed before {item.what} arrived")
                )
            session.has_ended = True
        self.socket.close(linger=200)

    def _greet(self, route: bytes, frame: "zmq.Frame") -> None:
        if not (fields := wire.read_greeting(frame.buffer)):
            return
        key = str(frame["User-Id"]) if self._has_keys else None
        sockets.widen_ipc(frame)
        try:
            if fields["version"] != wire.VERSION:
                raise Refused(
                    f"it speaks version {wire.VERSION} of the protocol, not {fields['version']}"
                )
            # The port tells a client that dialled us from one that means to go through a proxy.
            is_near = bool(self._near[0]) and fields.get("near") == self._near
            if is_near and self._near[1] and fields.get("redirect"):
                return self._tell(route, redirect=self._shortcut)
            hello = Hello.read(fields)
            if not (session := self.roster.find(hello, key)):
                session = self.roster.seat(hello, key)
                deliver = partial(self._deliver, session)
                session.channel = Channel(self._queue_size, self._max_message, deliver, self._later)
        except Refused as refusal:
            return self._tell(route, refused=str(refusal))
        if hello.attempt < session.attempt:  # from a connection that the client has since left
            return
        self._cut(session)
        session.route, session.attempt, self._routes[route] = route, hello.attempt, session
        self._tell(
            route,
            era=session.era,
            id=session.member.id,
            received=session.channel.received,
            queue_size=self._queue_size,
            max_message=self._max_message,
            near=self._shortcut if is_near else "",
        )
        received = hello.received if hello.era == session.era else 0
        session.channel.attach(partial(self._emit, session, route), received)
        self.roster.mark(session, Presence.JOINED)

    def _emit(self, session: Session, route: bytes, parts: list[Any]) -> None:
        try:
            sockets.send_message(self.socket, [route, *parts])
        except zmq.ZMQError:
            self._cut(session)

    def _tell(self, route: bytes, **fields: object) -> None:
        with contextlib.suppress(zmq.ZMQError):
            self.socket.send_multipart([route, wire.greeting(**fields)], NO_WAIT)

    def _dismiss(self, session: Session, refusal: str) -> None:
        session.channel.acknowledge()
        if session.route and refusal:
            self._tell(session.route, refused=refusal)
        self._cut(session)

    def _cut(self, session: Session) -> None:
        if session.route:
            del self._routes[session.route]
            session.route, session.cut_at = None, time.monotonic()
            session.channel.detach()

"""The server: handlers, one-way messages and barriers for any number of groups."""

import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Self, TypeVar, overload

from servecore.errors import InvalidRequest
from servecore.rpc import checks, context
from servecore.rpc.errors import Busy, PeerLost, Timeout
from servecore.rpc.members import Member, Presence
from servecore.rpc.server.handlers import Handlers
from servecore.rpc.server.listener import Listener
from servecore.rpc.server.router import Switchboard
from servecore.rpc.server.sessions import Session
from servecore.rpc.server.thread_pool import Workers
from servecore.rpc.transport import process, sockets, wire
from servecore.rpc.transport.channel import Later, Outgoing, run_later
from servecore.rpc.transport.futures import Pending
from servecore.rpc.transport.inbox import Inbox, Message
from servecore.rpc.transport.keys import Keys, PublicKeys, StrPath
from servecore.rpc.transport.process import Respond

_Function = TypeVar("_Function", bound=Callable[..., Any])
_TICK = 0.05


class Server:
    """Binds `address` at once, and serves from `start()` or `with` until it is closed."""

    def __init__(
        self,
        address: str = "tcp://127.0.0.1:0",
        *,
        state: Any = None,
        servers: Sequence[str] | None = None,
        rank: int | None = None,
        keys: Keys | StrPath | None = None,
        allowed: PublicKeys | None = None,
        insecure: bool = False,
        threads: int = 128,
        queue_size: int = 1024,
        max_message: int = 8 << 30,
        max_clients: int = 4096,
        peer_timeout: float = 10.0,
    ) -> None:
        peer_timeout = checks.seconds("peer_timeout", peer_timeout)
        threads = checks.integer("threads", threads)
        queue_size = checks.integer("queue_size", queue_size)
        max_message = checks.integer("max_message", max_message, lowest=1024)
        max_clients = checks.integer("max_clients", max_clients)
        self._servers, self._rank = context.place_server(address, servers, rank)
        self._max_unread = queue_size * max_clients
        self._generation = process.generation
        self._lock = threading.Lock()
        self._later: Later = deque()
        self._handlers, self._inbox = Handlers(state), Inbox()
        self._closing, self._closed = False, threading.Event()
        self._listener = listener = Listener(
            address, keys=keys, allowed=allowed, insecure=insecure, peer_timeout=peer_timeout
        )
        self._board = Switchboard(
            listener.socket,
            address=listener.address,
            shortcut=listener.shortcut,
            has_keys=keys is not None,
            queue_size=queue_size,
            max_message=max_message,
            max_clients=max_clients,
            peer_timeout=peer_timeout,
            later=self._later,
            deliver=self._deliver,
            on_presence=self._on_presence,
        )
        fd = listener.socket.fileno()
        self._workers = Workers(self._lock, fd, self._board.drain, self._later, threads)
        self._keeper = threading.Thread(target=self._keep, name="servecore-rpc-keeper", daemon=True)
        process.servers[self] = partial(self.close, timeout=0.5)

    @property
    def address(self) -> str:
        """Where it listens, with the port that it was given."""
        return self._listener.address

    @property
    def state(self) -> Any:
        return self._handlers.state

    @property
    def context(self) -> context.Context:
        return context.describe(self._rank, self._servers, len(self.clients()))

    def start(self) -> Self:
        with self._lock:
            self._check_open()
            if not self._handlers.started:
                self._handlers.started = time.monotonic()
                process.direct[self._listener.shortcut] = self._take_directly
                self._workers.add_thread()
                self._keeper.start()
        return self

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.close()

    @overload
    def register(self, name: str, function: _Function, *, request: bool = False) -> _Function: ...
    @overload
    def register(self, name: str, *, request: bool = False) -> Callable[[_Function], _Function]: ...
    def register(self, name: str, function: Any = None, *, request: bool = False) -> Any:
        """Answer calls to `name` with `function`, or return a decorator that does.

        With `request=True` its first argument is a `Request`. It may return a Future, to answer
        later without holding a thread. Tensors that it returns must not be changed afterwards.
        """
        if function is None and isinstance(name, str):
            return partial(self.register, name, request=request)
        self._handlers.register(name, function, request)
        return function

    def watch(self, callback: Callable[[Member, Presence], object]) -> None:
        """Report clients that come and go, in order, and before any later call runs."""
        self._handlers.watchers.append(callback)

    def clients(self) -> list[Member]:
        process.check_generation(self._generation, "server")
        with self._lock:
            return [s.member for s in self._board.roster.sessions.values() if s.is_present]

    def lookup(self, group: str, rank: int) -> int | None:
        """Return the id of a (group, rank) pair, or None if it has not registered."""
        process.check_generation(self._generation, "server")
        with self._lock:
            return self._board.roster.lookup(group, rank)

    def send(self, value: Any, *, client: int, timeout: float = 60.0) -> Future[None]:
        """Queue a message for a client's `recv`. Its tensors may change once the future is done."""
        timeout, packed = checks.seconds("timeout", timeout), wire.pack(value, "value")
        future = Pending()
        process.check_generation(self._generation, "server")
        with self._lock:
            self._check_open()
            if not (session := self._board.roster.by_id.get(client)):
                raise PeerLost(f"the server at {self.address} has no client with the id {client!r}")
            item = session.channel.watch(
                wire.MESSAGE, future, f"a message to {session.member}", timeout
            )
            item.payload = packed
            session.channel.post(item)
            self._after_use()
        return future

    def recv(self, *, timeout: float = 60.0) -> Message:
        """Return the next message. Raises Timeout, or PeerLost once for each lost client."""
        process.check_generation(self._generation, "server")
        if message := self._inbox.take(checks.seconds("timeout", timeout, zero=True)):
            return message
        raise Timeout(f"no message reached the server at {self.address} in {timeout:g} s")

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the server is closed. Returns False if the timeout came first."""
        return self._closed.wait(timeout)

    def close(self, *, timeout: float = 2.0) -> None:
        """Give running calls and pending messages up to `timeout` seconds, and then stop."""
        deadline = time.monotonic() + checks.seconds("timeout", timeout, zero=True)
        if self._generation != process.generation:
            return
        with self._lock:
            is_first, self._closing = not self._closing, True
        if not is_first:
            self._closed.wait(timeout + 2)
            return
        try:
            while self._has_work() and time.monotonic() < deadline:
                time.sleep(0.002)
        finally:
            self._stop()

    def _has_work(self) -> bool:
        with self._lock:
            sessions = self._board.roster.sessions.values()
            return any(s.route and (s.running or s.channel.unacknowledged) for s in sessions)

    def _stop(self) -> None:
        process.direct.pop(self._listener.shortcut, None)
        process.servers.pop(self, None)
        with self._lock:
            self._workers.stop()
            self._board.close()
        self._inbox.close(PeerLost(f"the server at {self.address} is closed"))
        if self._handlers.started:
            self._keeper.join()
        self._workers.join()
        self._listener.close()
        self._closed.set()
        run_later(self._later)

    def _check_open(self) -> None:
        if self._closing:
            raise PeerLost(f"the server at {self.address} is closed")

    def _keep(self) -> None:
        due = 0.0
        while not self._board.socket.closed:
            if self._listener.judge_socket:
                self._listener.admit(_TICK)
            else:
                time.sleep(_TICK)
            with self._lock:
                if (now := time.monotonic()) >= due and not self._board.socket.closed:
                    due = now + _TICK / 2
                    self._board.tick(now)
                    self._after_use()

    def _after_use(self) -> None:
        """Requires: the lock, and an open socket."""
        if self._later or self._workers.jobs or sockets.is_readable(self._board.socket):
            self._workers.wake()

    def _deliver(self, session: Session, kind: int, call: int, payload: wire.Received) -> None:
        member, channel = session.member, session.channel
        if kind in (wire.CALL, wire.BARRIER, wire.LOOKUP):
            session.running += 1
            if session.running > channel.queue_size:
                busy = Busy(f"the server already has {channel.queue_size} calls from this client")
                self._post(session, call, wire.FAULT, wire.pack_fault(busy))
            elif kind == wire.BARRIER:
                session.group.arrive(member.rank, call, partial(self._release, session, call))
            elif kind == wire.LOOKUP:
                self._later.append(partial(self._look_up, session, call, payload))
            elif self._closing:
                closing = PeerLost(f"the server at {self.address} is closing, and ran nothing")
                self._post(session, call, wire.FAULT, wire.pack_fault(closing))
            else:
                respond = partial(self._respond, session, call)
                self._workers.jobs.append(partial(self._run, session, payload, respond))
        elif kind == wire.MESSAGE and len(self._inbox) < self._max_unread:
            self._inbox.add(member.id, payload, partial(self._free, session))
        elif kind == wire.WITHDRAW:
            session.group.withdraw(member.rank, call)
        elif kind == wire.BYE:
            self._board.roster.end(session, Presence.LOST if len(payload) else Presence.LEFT)
        else:
            raise wire.Violation(f"the server cannot take a message of kind {kind}")

    def _run(self, session: Session, payload: wire.Received, respond: Respond) -> None:
        if not session.has_ended:  # or a client that was fenced out could still act
            self._handlers.run(session.member, payload, respond)

    def _look_up(self, session: Session, call: int, payload: wire.Received) -> None:
        try:
            group, rank = wire.unpack(payload)
        except (TypeError, ValueError) as error:
            return self._respond(session, call, wire.ERROR, wire.pack_error(error))
        self._respond(session, call, wire.RESULT, wire.pack(self.lookup(group, rank), "id"))

    def _respond(self, session: Session, call: int, kind: int, packed: wire.Packed) -> None:
        with self._lock:
            if not session.has_ended:
                self._post(session, call, *_within_limit(session, kind, packed))
                self._after_use()

    def _release(self, session: Session, call: int, error: PeerLost | Timeout | None) -> None:
        if error:
            self._post(session, call, wire.FAULT, wire.pack_fault(error))
        else:
            self._post(session, call, wire.RESULT, wire.pack(None, "result"))

    def _post(self, session: Session, call: int, kind: int, packed: wire.Packed) -> None:
        session.running -= 1
        session.channel.post(Outgoing(kind, call, packed))

    def _free(self, session: Session) -> None:
        with self._lock:
            if not session.has_ended:
                session.channel.free(session.channel.era)
                self._after_use()

    def _on_presence(self, member: Member, presence: Presence) -> None:
        if presence is Presence.LOST:
            self._inbox.lose(member.id, f"the server at {self.address} has lost {member}")
        else:
            self._inbox.regain(member.id)
        if self._handlers.watchers:
            self._handlers.news.append((member, presence))
            self._later.append(self._handlers.announce)

    def _take_directly(
        self, token: str, payload: wire.Received, answer: Respond, on_this_thread: bool
    ) -> bool:
        """Run a call from a client in this process. What is refused here, the wire explains."""

        def respond(kind: int, packed: wire.Packed) -> None:
            assert session
            answer(*_within_limit(session, kind, packed))
            with self._lock:
                session.running -= 1

        with self._lock:
            session = self._board.roster.sessions.get(token)
            if not session or self._closing or session.running >= session.channel.queue_size:
                return False
            session.running += 1
            if not on_this_thread:
                self._workers.jobs.append(partial(self._run, session, payload, respond))
                self._workers.wake()
                return True
        self._handlers.run(session.member, payload, respond)
        return True


def _within_limit(session: Session, kind: int, packed: wire.Packed) -> tuple[int, wire.Packed]:
    error: InvalidRequest | None = session.channel.too_large(packed, "the result")
    return (wire.FAULT, wire.pack_fault(error)) if error and kind == wire.RESULT else (kind, packed)

"""The client: calls, one-way messages and barriers, with any number of servers."""

import asyncio
import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, Self

from servecore.errors import InvalidRequest
from servecore.rpc import addresses, checks, context
from servecore.rpc.client.io_loop import Driver
from servecore.rpc.client.session import Link, Settings
from servecore.rpc.errors import PeerLost, Refused, Timeout
from servecore.rpc.transport import process, wire
from servecore.rpc.transport.channel import Outgoing
from servecore.rpc.transport.futures import Blocking, Outcome, Pending
from servecore.rpc.transport.inbox import Inbox, Message
from servecore.rpc.transport.keys import Keys, PublicKeys, StrPath, as_keys, public_keys

DEFAULT_TIMEOUT = 60.0
_FIRST_ATTEMPT_SECONDS = 2.0
_VERDICT_SECONDS = 2.0  # for a server to say who a barrier lacked


class Client:
    """Registers with the servers that are up, and keeps dialling the rest. Threads may share it."""

    def __init__(
        self,
        servers: Sequence[str] | str,
        *,
        group: str | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        takeover: bool = False,
        keys: Keys | StrPath | None = None,
        server_key: PublicKeys | None = None,
        transport: Literal["auto", "tcp"] = "auto",
        timeout: float | None = None,
        peer_timeout: float = 10.0,
    ) -> None:
        self._addresses = [servers] if isinstance(servers, str) else list(servers)
        for address in self._addresses:
            addresses.check_dialable(address)
        if not self._addresses:
            raise ValueError("a client needs the address of at least one server")
        if len(set(self._addresses)) < len(self._addresses):
            raise InvalidRequest(f"a server is listed twice in {self._addresses}")
        if transport not in ("auto", "tcp"):
            raise ValueError(f"transport must be 'auto' or 'tcp', not {transport!r}")
        server_keys = _server_keys(keys, server_key, len(self._addresses))
        group, rank, world_size = context.place_client(group, rank, world_size)
        self._timeout = None if timeout is None else checks.seconds("timeout", timeout)
        self._settings = settings = Settings(
            group=group,
            rank=rank,
            world_size=world_size,
            takeover=bool(takeover),
            keys=None if keys is None else as_keys(keys),
            shortcuts=transport == "auto",
            peer_timeout=checks.seconds("peer_timeout", peer_timeout),
        )
        self._generation, self._is_closing = process.generation, False
        self._inbox, self._driver = Inbox(), Driver(self._tick, self._hang_up)
        self._links = [
            Link(index, address, server_keys[index], settings, self._driver, self._inbox)
            for index, address in enumerate(self._addresses)
        ]
        process.clients[self] = partial(self._close, 1.0)
        try:
            self._driver.use(lambda: self._tick(0))
            self._driver.start()
            self._wait_for_links("has_tried", _FIRST_ATTEMPT_SECONDS)
        except BaseException:
            self._close(1.0, True)
            raise

    @property
    def group(self) -> str | None:
        return self._settings.group

    @property
    def rank(self) -> int:
        return self._settings.rank

    @property
    def world_size(self) -> int:
        return self._settings.world_size

    @property
    def servers(self) -> tuple[str, ...]:
        return tuple(self._addresses)

    @property
    def context(self) -> context.Context:
        return context.describe(self.rank, self._addresses, self.world_size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: object, traceback: object) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self._close(2.0, not is_clean)

    def connect(self, *, timeout: float | None = None) -> None:
        """Wait until every server has registered this client."""
        if absent := self._wait_for_links("is_up", self._seconds(timeout)):
            raise PeerLost(absent.absence())

    def call(
        self, name: str, /, *args: Any, server: int = 0, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        """Run a handler, at most once, and return its result."""
        may_run_here = timeout is None and self._timeout is None
        outcome = Blocking()
        link, item = self._call(outcome, name, args, kwargs, server, timeout, may_run_here)
        return self._await(outcome, link, item)

    def submit(
        self, name: str, /, *args: Any, server: int = 0, timeout: float | None = None, **kwargs: Any
    ) -> Future[Any]:
        """Start a call. Its tensors may be changed once the future is done."""
        self._call(future := Pending(self._driver.wait), name, args, kwargs, server, timeout, False)
        return future

    async def acall(
        self, name: str, /, *args: Any, server: int = 0, timeout: float | None = None, **kwargs: Any
    ) -> Any:
        link, item = self._call(future := Pending(), name, args, kwargs, server, timeout, False)
        try:
            return await asyncio.wrap_future(future)
        except asyncio.CancelledError:
            self._driver.use(partial(link.give_up, item))
            raise

    def send(self, value: Any, *, server: int = 0, timeout: float | None = None) -> Future[None]:
        """Queue a message for a server's `recv`. Its tensors may change once the future is done."""
        packed = wire.pack(value, "value")
        link, seconds = self._link(server), self._seconds(timeout)
        future = Pending(self._driver.wait)
        self._start(future, link, wire.MESSAGE, packed, "a message", seconds)
        return future

    def recv(self, *, timeout: float | None = None) -> Message:
        """Return the next message. Raises Timeout, or PeerLost if a server has gone."""
        process.check_generation(self._generation, "client")
        seconds = self._seconds(timeout, zero=True)
        if message := self._inbox.take(seconds):
            return message
        if absent := next((link for link in self._links if not link.is_up), None):
            raise PeerLost(absent.absence())
        raise Timeout(f"no message came from {', '.join(self._addresses)} in {seconds:g} s")

    def barrier(self, *, server: int = 0, timeout: float | None = None) -> None:
        """Wait for every member of the group that has not left."""
        link, seconds = self._link(server), self._seconds(timeout)
        outcome, limit = Blocking(), seconds + _VERDICT_SECONDS
        item = self._start(outcome, link, wire.BARRIER, b"", "the barrier", limit)
        try:
            self._driver.wait(outcome, item.made + seconds)
        finally:
            if not outcome.is_done:
                self._driver.use(partial(link.withdraw, item))
        self._await(outcome, link, item)

    def lookup(
        self,
        group: str | None = None,
        rank: int | None = None,
        *,
        server: int = 0,
        timeout: float | None = None,
    ) -> int | None:
        """Return the id that a server gave a (group, rank) pair, by default ours, or else None."""
        link, seconds = self._link(server), self._seconds(timeout)
        pair = self.group if group is None else group, self.rank if rank is None else rank
        outcome, packed = Blocking(), wire.pack(pair, "group", "rank")
        item = self._start(outcome, link, wire.LOOKUP, packed, "a lookup", seconds)
        found: int | None = self._await(outcome, link, item)
        return link.id if pair == (None, self.rank) else found

    def close(self, *, timeout: float = 2.0) -> None:
        """Give pending messages up to `timeout` seconds to arrive, and leave the group."""
        self._close(checks.seconds("timeout", timeout, zero=True), False)

    def _close(self, timeout: float, has_failed: bool) -> None:
        if self._generation != process.generation:
            return
        with self._driver.lock:
            if self._is_closing:
                return
            self._is_closing = True
        deadline = time.monotonic() + timeout
        try:
            farewells = self._driver.use(
                lambda: [link.say_goodbye(has_failed) for link in self._links]
            )
            for link, farewell in zip(self._links, farewells, strict=True):
                while not farewell.is_done and link.is_worth_waiting_for():
                    if (now := time.monotonic()) >= deadline:
                        break
                    self._driver.wait(farewell, min(deadline, now + 0.01))
        finally:
            process.clients.pop(self, None)
            self._inbox.close(PeerLost("the client is closed"))
            self._driver.stop(self._abandon)

    def _abandon(self) -> None:
        for link in self._links:
            link.hang_up()
            link.fail_all(
                lambda item: PeerLost(f"the client closed before {item.what} was answered")
            )

    def _tick(self, now: float) -> None:
        for link in self._links:
            link.tick(now)

    def _hang_up(self) -> None:
        for link in self._links:
            link.hang_up()

    def _wait_for_links(self, attribute: str, seconds: float) -> Link | None:
        """Return a link that lacks the attribute at the deadline, if any."""
        deadline = time.monotonic() + seconds
        for link in self._links:
            while self._check(link) and not getattr(link, attribute):
                if time.monotonic() >= deadline:
                    return link
                time.sleep(0.001)
            self._check(link)
        return None

    def _check(self, link: Link) -> bool:
        if self._is_closing:
            raise PeerLost("the client is closed")
        if link.refusal:
            raise Refused(link.refusal)
        return True

    def _link(self, server: int) -> Link:
        process.check_generation(self._generation, "client")
        if not 0 <= server < len(self._links):
            raise IndexError(f"server must be from 0 to {len(self._links) - 1}, not {server!r}")
        return self._links[server]

    def _seconds(self, timeout: float | None, *, zero: bool = False) -> float:
        if timeout is None:
            return self._timeout or DEFAULT_TIMEOUT
        return checks.seconds("timeout", timeout, zero=zero)

    def _call(
        self,
        outcome: Outcome,
        name: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        server: int,
        timeout: float | None,
        may_run_here: bool,
    ) -> tuple[Link, Outgoing]:
        if type(name) is not str:
            raise TypeError(f"a handler's name is a str, not {type(name).__name__}")
        link, seconds, what = self._link(server), self._seconds(timeout), f"the call to {name!r}"
        packed = wire.pack((name, args, kwargs), "name", "args", "kwargs")
        direct = link.direct
        if not direct or link.channel.too_large(packed, what):
            return link, self._start(outcome, link, wire.CALL, packed, what, seconds)
        item = self._start(outcome, link, wire.CALL, None, what, seconds)
        if may_run_here:
            item.deadline = float("inf")  # this thread is not waiting while it runs the handler
        answer = partial(self._answer_directly, link, item)
        if not direct(link.token, wire.hand_over(packed), answer, may_run_here):
            self._driver.use(partial(link.post, item, packed), link.drain)
        item.deadline = time.monotonic() + seconds
        return link, item

    def _answer_directly(self, link: Link, item: Outgoing, kind: int, packed: wire.Packed) -> None:
        payload = wire.hand_over(packed)
        with self._driver.lock:
            link.channel.answer(kind, item.call, payload)
        self._driver.finish()

    def _start(
        self,
        outcome: Outcome,
        link: Link,
        kind: int,
        packed: wire.Packed | None,
        what: str,
        seconds: float,
    ) -> Outgoing:
        """Open a request, and send it if it has a payload."""

        def start() -> Outgoing:
            if self._is_closing or link.refusal:
                self._check(link)
            item = link.channel.watch(kind, outcome, what, seconds)
            item.payload, item.direct = packed, packed is None
            if packed is not None:
                link.channel.post(item)
            return item

        item: Outgoing | None = self._driver.use(start, link.drain)
        if item is None:
            raise PeerLost("the client is closed")
        return item

    def _await(self, outcome: Blocking, link: Link, item: Outgoing) -> Any:
        try:
            self._driver.wait(outcome, item.deadline)
        finally:
            if not outcome.is_done:
                self._driver.use(partial(link.give_up, item))
        if not outcome.is_done:  # Another thread has its answer in hand.
            self._driver.wait(outcome, float("inf"))
        return outcome.take()


def _server_keys(keys: object, given: PublicKeys | None, servers: int) -> Sequence[str | None]:
    if (keys is None) != (given is None):
        raise ValueError("give both keys= and server_key=, the server's public key")
    found: Sequence[str | None] = [None] if given is None else public_keys(given)
    if len(found) not in (1, servers):
        raise ValueError(f"server_key must be one key, or one for each of the {servers} servers")
    return list(found) * (servers // len(found))

"""Runs users' code: handlers, and those who watch clients come and go."""

import asyncio
import dataclasses
import logging
import threading
import time
import types
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

from servecore.rpc.members import Member, Presence
from servecore.rpc.transport import wire
from servecore.rpc.transport.futures import in_background
from servecore.rpc.transport.process import Respond

# A server serves once it is entered, which is just before its handlers are registered.
_START_UP_SECONDS = 1.0
_log = logging.getLogger("servecore.rpc")


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """The first argument of a handler that was registered with `request=True`."""

    client: Member
    state: Any


class Handlers:
    def __init__(self, state: Any) -> None:
        self.state = state
        self.started = 0.0
        self.watchers: list[Callable[[Member, Presence], object]] = []
        self.news: deque[tuple[Member, Presence]] = deque()
        self._by_name: dict[str, tuple[Callable[..., Any], bool]] = {}
        self._registered = threading.Condition()
        self._announcing = threading.RLock()
        self._is_announcing = False

    def register(self, name: str, function: Callable[..., Any], request: bool) -> None:
        if not isinstance(name, str) or not callable(function):
            raise TypeError("register takes a name and a function")
        with self._registered:
            if name in self._by_name:
                raise ValueError(f"a handler is already registered as {name!r}")
            self._by_name[name] = function, request
            self._registered.notify_all()

    def announce(self) -> None:
        """Tell the watchers, in order. An item stays in `news` until they have all heard it."""
        with self._announcing:
            if self._is_announcing:  # A watcher has called its own server.
                return
            self._is_announcing = True
            try:
                while self.news:
                    for watcher in self.watchers:
                        try:
                            watcher(*self.news[0])
                        except Exception:
                            _log.exception("a watcher failed")
                    self.news.popleft()
            finally:
                self._is_announcing = False

    def run(self, client: Member, payload: wire.Received, respond: Respond) -> None:
        if self.news:
            self.announce()
        try:
            name, args, kwargs = wire.unpack(payload)
            function, wants_request = self._by_name.get(name) or self._wait_for(name)
            if wants_request:
                args = (Request(client=client, state=self.state), *args)
            result = function(*args, **kwargs)
            if isinstance(result, types.CoroutineType):
                # A direct call may come from a thread whose loop is running.
                result = in_background(partial(asyncio.run, result), "servecore-rpc-coroutine")
            if isinstance(result, Future):
                return result.add_done_callback(partial(_finish, respond))
            packed = wire.pack(result, "result")
        except BaseException as error:
            respond(wire.ERROR, wire.pack_error(error))
            if isinstance(error, KeyboardInterrupt) and _is_main_thread():
                raise
        else:
            respond(wire.RESULT, packed)

    def _wait_for(self, name: str) -> tuple[Callable[..., Any], bool]:
        with self._registered:
            left = self.started + _START_UP_SECONDS - time.monotonic()
            if self._registered.wait_for(lambda: name in self._by_name, left):
                return self._by_name[name]
        raise LookupError(f"no handler is registered as {name!r:.200}")


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _finish(respond: Respond, future: Future[Any]) -> None:
    try:
        packed = wire.pack(future.result(), "result")
    except BaseException as error:
        respond(wire.ERROR, wire.pack_error(error))
    else:
        respond(wire.RESULT, packed)

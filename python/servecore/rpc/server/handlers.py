"""Runs the user's code: the handlers of calls, and the callbacks given to `Server.watch`."""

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
from typing import Any, TypeAlias

from servecore.rpc.members import Member, Presence
from servecore.rpc.transport import wire
from servecore.rpc.transport.futures import in_background
from servecore.rpc.transport.process import Respond

Watcher: TypeAlias = Callable[[Member, Presence], object]

# `with Server()` starts serving before the block registers its handlers. So for this long after the
# start, a call to an unknown name waits for the handler instead of failing.
_STARTUP_SECONDS = 1.0
_log = logging.getLogger("servecore.rpc")


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """The first argument of a handler that was registered with `request=True`."""

    client: Member
    state: Any


class Handlers:
    def __init__(self, state: Any) -> None:
        self.state = state
        self.started = 0.0  # when the server started, or 0 before then
        self.watchers: tuple[Watcher, ...] = ()  # guarded by the server's lock
        self._events: deque[tuple[tuple[Watcher, ...], Member, Presence]] = deque()
        self._by_name: dict[str, tuple[Callable[..., Any], bool]] = {}
        self._registered = threading.Condition()
        self._notify_lock = threading.RLock()
        self._is_notifying = False

    def register(self, name: str, function: Callable[..., Any], request: bool) -> None:
        if not isinstance(name, str) or not callable(function):
            raise TypeError("register takes a name and a function")
        with self._registered:
            if name in self._by_name:
                raise ValueError(f"a handler is already registered as {name!r}")
            self._by_name[name] = function, request
            self._registered.notify_all()

    def add_event(self, member: Member, presence: Presence) -> None:
        """Queue an event for the current watchers, not later ones. Requires: the server's lock."""
        self._events.append((self.watchers, member, presence))

    def notify_watchers(self) -> None:
        """Pass the queued events to their watchers, in order.

        An event stays queued until its watchers have all returned, which makes `run` wait for them.
        """
        with self._notify_lock:
            if self._is_notifying:  # A watcher has called its own server.
                return
            self._is_notifying = True
            try:
                while self._events:
                    watchers, member, presence = self._events[0]
                    for watcher in watchers:
                        try:
                            watcher(member, presence)
                        except Exception:
                            _log.exception("a watcher failed")
                    self._events.popleft()
            finally:
                self._is_notifying = False

    def run(self, client: Member, payload: wire.Received, respond: Respond) -> None:
        """Decode a call, run its handler, and pass the result or exception to `respond`."""
        if self._events:
            self.notify_watchers()
        try:
            name, args, kwargs = wire.unpack(payload)
            function, wants_request = self._by_name.get(name) or self._wait_for(name)
            if wants_request:
                args = (Request(client=client, state=self.state), *args)
            result = function(*args, **kwargs)
            if isinstance(result, types.CoroutineType):
                # Not on this thread: a direct call may come from a running event loop.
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
            left = self.started + _STARTUP_SECONDS - time.monotonic()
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

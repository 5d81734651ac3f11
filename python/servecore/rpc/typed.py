"""Typed requests on top of `Client.call`, for `ps` and `fl`. Not public.

Each type of request is a dataclass, with one handler and one type of reply.
"""

import dataclasses
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar, dataclass_transform

from servecore.errors import InvalidRequest
from servecore.rpc.client.client import Client
from servecore.rpc.errors import Busy, PeerLost, Refused, RemoteError, Timeout
from servecore.rpc.members import Member
from servecore.rpc.server.handlers import Request
from servecore.rpc.server.server import Server
from servecore.values import register_node

_Class = TypeVar("_Class", bound=type)
_Reply = TypeVar("_Reply")
_Request = TypeVar("_Request", bound="TypedRequest[Any]")

_SHARED_ERRORS: tuple[type[Exception], ...] = (InvalidRequest, Busy, PeerLost, Refused, Timeout)


@dataclass_transform(frozen_default=True)
def record(cls: _Class) -> _Class:
    """Make `cls` a frozen dataclass, and register it so that it can be decoded from the wire."""
    dataclasses.dataclass(frozen=True)(cls)
    return register_node(cls)


class TypedRequest(Generic[_Reply]):
    """The base class of requests. The type parameter is the type of the reply.

    A request is sent as a call: its class name is the handler's name, and its fields are the
    arguments. So the codec needs no Python callback for the request's own class.
    """


def handle(
    server: Server, kind: type[_Request], handler: Callable[[Member, _Request], object]
) -> None:
    """Register `handler` to answer requests of the type `kind`."""

    def run(request: Request, *fields: object) -> object:
        return handler(request.client, kind(*fields))

    server.register(kind.__name__, run, request=True)


class Caller:
    """Sends typed requests through a client.

    If a handler raises an RPC error, InvalidRequest or one of `errors`, the caller gets that type
    of exception instead of a RemoteError.
    """

    def __init__(self, client: Client, *errors: type[Exception]) -> None:
        self.client = client
        self._errors = {error.__name__: error for error in (*_SHARED_ERRORS, *errors)}

    def call(
        self, request: TypedRequest[_Reply], server: int = 0, timeout: float | None = None
    ) -> _Reply:
        try:
            reply: _Reply = self.client.call(
                type(request).__name__, *vars(request).values(), server=server, timeout=timeout
            )
        except RemoteError as error:
            raise self.restored(error) from None
        return reply

    def submit(
        self, request: TypedRequest[_Reply], server: int = 0, timeout: float | None = None
    ) -> Future[_Reply]:
        """Start a request. Pass the future to `result` for the reply."""
        return self.client.submit(
            type(request).__name__, *vars(request).values(), server=server, timeout=timeout
        )

    def result(self, future: Future[_Reply]) -> _Reply:
        try:
            return future.result()
        except RemoteError as error:
            raise self.restored(error) from None

    def restored(self, error: RemoteError) -> Exception:
        """Return the handler's exception as its original type if that is known, or else `error`."""
        known = self._errors.get(error.type_name)
        return known(error.message) if known else error

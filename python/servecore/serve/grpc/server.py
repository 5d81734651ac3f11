"""The gRPC side of one worker: its port, its limits, and who may call what."""

import asyncio
import dataclasses
import functools
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import unquote

import grpc

from servecore.serve.grpc.control import Control
from servecore.serve.grpc.infer import Inference
from servecore.serve.grpc.statuses import GrpcError, as_grpc_error
from servecore.serve.security import Tls, is_authorized
from servecore.serve.service import Service

access_log = logging.getLogger("servecore.access")

Method = Callable[[Any, Any], Awaitable[bytes | None]]

_SERVICE = "/inference.GRPCInferenceService/"
_HEALTH_CHECK = "/grpc.health.v1.Health/Check"
_HEALTH_METHODS = (f"{_SERVICE}ServerLive", f"{_SERVICE}ServerReady", _HEALTH_CHECK)
_IDLE_SECONDS = 600
_MAX_CALLS_A_CONNECTION = 1000  # a client holds any more back
_MAX_OPTION = 2**31 - 1


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    address: str  # HOST:PORT
    shares_port: bool  # with the other workers
    tls: Tls | None
    token: bytes | None = dataclasses.field(repr=False)
    max_message: int
    max_bytes_in_flight: int
    stream_depth: int  # how many of a stream's requests may be unanswered
    max_connections: int
    handshake_timeout: float
    access_log: bool


class GrpcServer:
    """Runs on the event loop that it is made on. Its methods take and return plain bytes."""

    def __init__(self, service: Service, options: Options) -> None:
        self._options = options
        self._inference = Inference(
            service, max_bytes=options.max_bytes_in_flight, stream_depth=options.stream_depth
        )
        control = Control(service)
        unary = {_SERVICE + name: method for name, method in control.methods().items()}
        unary |= {f"{_SERVICE}ModelInfer": self._inference.unary, _HEALTH_CHECK: control.health}
        self._handlers = {path: self._unary(path, method) for path, method in unary.items()}
        path = f"{_SERVICE}ModelStreamInfer"
        self._handlers[path] = self._streaming(path, self._inference.stream)
        self._server = grpc.aio.server(handlers=[self], options=_channel_arguments(options))

    async def start(self) -> None:
        address, tls = self._options.address, self._options.tls
        try:
            if tls:
                self._server.add_secure_port(address, _credentials(tls))
            else:
                self._server.add_insecure_port(address)
        except RuntimeError:  # gRPC has logged the cause
            raise OSError(f"cannot serve gRPC on {address}") from None
        await self._server.start()

    async def stop(self, seconds: float) -> None:
        """Refuse new requests, and give those that were accepted this long to be answered."""
        self._inference.end_streams()
        await self._server.stop(seconds)

    def service(self, call: Any) -> Any:
        """Return a call's handler. gRPC asks for it before any of the call's messages is read."""
        path, token = call.method, self._options.token
        if token is not None and path not in _HEALTH_METHODS:
            header = dict(call.invocation_metadata).get("authorization", "")
            if not is_authorized(token, header.encode(errors="replace")):
                message = "this needs the metadata authorization: Bearer, and the server's token"
                return self._refusal(path, grpc.StatusCode.UNAUTHENTICATED, message)
        return self._handlers.get(path) or self._refusal(
            path, grpc.StatusCode.UNIMPLEMENTED, f"{path[:200]} is not supported"
        )

    def _refusal(self, path: str, code: grpc.StatusCode, message: str) -> Any:
        async def refuse(*_: object) -> None:
            raise GrpcError(code, message)

        return self._streaming(path, refuse)  # a unary handler would be given the whole message

    def _unary(self, path: str, method: Method) -> Any:
        if path in _HEALTH_METHODS:  # anyone may call these, so their messages are left unread
            unread = self._reporting(path, lambda _, context: method(b"", context))
            return grpc.stream_unary_rpc_method_handler(unread)
        return grpc.unary_unary_rpc_method_handler(self._reporting(path, method))

    def _streaming(self, path: str, method: Method) -> Any:
        return grpc.stream_stream_rpc_method_handler(self._reporting(path, method))

    def _reporting(self, path: str, method: Method) -> Method:
        """Give a method's errors their statuses, and its calls their lines in the access log."""

        async def call(request: Any, context: Any) -> bytes | None:
            try:
                return await method(request, context)
            except Exception as error:
                failure = as_grpc_error(error)
            await context.abort(failure.code, failure.message)
            return None

        return functools.partial(_logged, path, call) if self._options.access_log else call


async def _logged(path: str, method: Method, request: Any, context: Any) -> bytes | None:
    client = unquote(context.peer()).partition(":")[2].rpartition(":")[0].strip("[]")
    began_at = time.perf_counter()
    status, response = "OK", None
    try:
        return (response := await method(request, context))
    except grpc.aio.AbortError:
        status = context.code().name
        raise
    except asyncio.CancelledError:
        status = "CANCELLED"
        raise
    finally:
        size, elapsed = len(response or b""), (time.perf_counter() - began_at) * 1e3
        access_log.info("%s gRPC %a %s %d %.1f ms", client, path[:1000], status, size, elapsed)


def _channel_arguments(options: Options) -> list[tuple[str, int]]:
    arguments = {
        "grpc.so_reuseport": options.shares_port,
        "grpc.max_receive_message_length": options.max_message,
        "grpc.max_allowed_incoming_connections": options.max_connections,
        "grpc.max_concurrent_streams": _MAX_CALLS_A_CONNECTION,
        "grpc.server_handshake_timeout_ms": max(options.handshake_timeout * 1000, 1),
        "grpc.max_connection_idle_ms": _IDLE_SECONDS * 1000,
    }
    return [(name, int(min(value, _MAX_OPTION))) for name, value in arguments.items()]


def _credentials(tls: Tls) -> Any:
    return grpc.ssl_server_credentials(
        [(tls.key.read_bytes(), tls.cert.read_bytes())],
        root_certificates=tls.client_ca.read_bytes() if tls.client_ca else None,
        require_client_auth=tls.client_ca is not None,
    )

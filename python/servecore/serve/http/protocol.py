"""uvicorn's HTTP/1.1 protocol, with a limit on the headers and a fast path for small requests."""

import asyncio
import json
import re
from http import HTTPStatus
from typing import Any

from servecore.extras import require
from servecore.serve.http.bodies import headers_of
from servecore.serve.http.infer import PendingReply, Reply, send_reply, unless_disconnected

require("uvicorn", extra="serve")
require("httptools", extra="serve")

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol  # noqa: E402

_MAX_HEADER_BYTES = 1 << 16
_ERROR = json.dumps(
    {"error": f"the headers are larger than the limit of {_MAX_HEADER_BYTES} bytes"}
)
_HEADERS_TOO_LARGE = (
    "HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    f"content-length: {len(_ERROR)}\r\nconnection: close\r\n\r\n{_ERROR}"
).encode()
_STATUS_LINES = {s.value: f"HTTP/1.1 {s.value} {s.phrase}\r\n".encode() for s in HTTPStatus}
_PLAIN_INFER_URL = re.compile(rb"/v2/models/([\w.-]+)(?:/versions/(\d+))?/infer")


class _LimitedHeaders(HttpToolsProtocol):
    """Limits the size of a request's headers, which uvicorn does not. Checked after each read."""

    _header_bytes = 0  # bytes received since headers last ended or body data last arrived

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.transport.write(_HEADERS_TOO_LARGE)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)


class Protocol(_LimitedHeaders):
    """Starts inference requests directly, because an ASGI call costs several times a cache hit.

    When an inference request's headers end, uvicorn is not told yet. If the whole body arrives in
    the same socket read, `InferRoute.start` is called at once. A finished reply is written here,
    and a pending reply runs as uvicorn's task for the request. If the body is incomplete at the end
    of the read, or has several chunks, the withheld parser callbacks are replayed to uvicorn.
    """

    _held: re.Match[bytes] | None = None  # the URL of the request that is held back
    _body = b""
    _is_idle = False  # the last request was answered here, and no other has begun

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._disconnect: asyncio.Future[None] = self.loop.create_future()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._disconnect.set_result(None)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._held:
            self._pass_to_uvicorn()
        elif self._is_idle:
            self._is_idle = False
            self.on_response_complete()  # starts the keep-alive timer

    def on_message_begin(self) -> None:
        self._is_idle = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._may_answer() and (url := _PLAIN_INFER_URL.fullmatch(self.url)):
            self._held, self._header_bytes = url, 0
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._held and self._body:  # a chunked body
            self._pass_to_uvicorn()
        if self._held:
            self._body = body
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if url := self._held:
            body, self._held, self._body = self._body, None, b""
            app: Any = self.config.app
            name, version = url[1].decode(), url[2].decode() if url[2] else None
            reply = app.infer.start(name, version, headers_of(self.scope), body)
            if isinstance(reply, tuple):
                return self._write(reply)
            self._finish_in_task(name, reply)
        super().on_message_complete()

    def _may_answer(self) -> bool:
        """Whether a reply may be written now: no earlier one is due, and the client is reading."""
        parser = self.parser
        return (
            (self.cycle is None or self.cycle.response_complete)
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and not (self.flow.write_paused or parser.should_upgrade())
        )

    def _write(self, reply: Reply) -> None:
        status, headers, body = reply
        lines = b"".join([b"%b: %b\r\n" % header for header in headers])
        head = b"%b%bcontent-length: %d\r\n\r\n" % (_STATUS_LINES[status], lines, len(body))
        self.transport.writelines((head, body))
        self._is_idle = True

    def _finish_in_task(self, name: str, pending: PendingReply) -> None:
        """Let uvicorn run the task, so that it orders pipelined replies and drains at shutdown."""
        pending = unless_disconnected(pending, self._disconnect)
        app, self.app = self.app, lambda scope, receive, send: send_reply(name, pending, send)
        try:
            super().on_headers_complete()  # starts `self.app`
        finally:
            self.app = app

    def _pass_to_uvicorn(self) -> None:
        body, self._held, self._body = self._body, None, b""
        super().on_headers_complete()
        if body:
            super().on_body(body)

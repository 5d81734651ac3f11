"""uvicorn's HTTP parser, with a limit on the headers and a short way for small hits."""

import json
import re
from typing import Any

from servecore.extras import require
from servecore.serve.http.infer import Reply

require("uvicorn", extra="serve")
require("httptools", extra="serve")

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol  # noqa: E402

_MOST_HEAD_BYTES = 1 << 16
_ERROR = json.dumps({"error": f"the headers are larger than the limit of {_MOST_HEAD_BYTES} bytes"})
_REFUSAL = (
    "HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    f"content-length: {len(_ERROR)}\r\nconnection: close\r\n\r\n{_ERROR}"
).encode()
_PLAIN_INFER_URL = re.compile(rb"/v2/models/([\w.-]+)(?:/versions/(\d+))?/infer")


class _LimitedHeaders(HttpToolsProtocol):
    """uvicorn would buffer them without end. They may pass the limit by what one read holds."""

    _pending = 0  # bytes since the last read that ended some headers or had some of a body

    def data_received(self, data: bytes) -> None:
        self._pending += len(data)
        super().data_received(data)
        if self._pending > _MOST_HEAD_BYTES and not self.transport.is_closing():
            self.transport.write(_REFUSAL)
            self.transport.close()

    def on_headers_complete(self) -> None:
        self._pending = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending = 0
        super().on_body(body)


class Protocol(_LimitedHeaders):
    """Answers a hit inside the read that brought it, since an ASGI call costs several hits.

    A request that may be one is held back from uvicorn until it ends, or the read does. If it has
    no answer by then, uvicorn gets the callbacks that it missed.
    """

    _held: re.Match[bytes] | None = None  # that request's URL
    _body = b""
    _is_idle = False  # the last thing that was read has been answered here

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._held:
            self._hand_over()
        elif self._is_idle:
            self._is_idle = False
            self.on_response_complete()  # starts the keep-alive timer

    def on_message_begin(self) -> None:
        self._is_idle = False
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        if self._may_answer() and (url := _PLAIN_INFER_URL.fullmatch(self.url)):
            self._held, self._pending = url, 0
        else:
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._held and self._body:  # it comes in chunks
            self._hand_over()
        if self._held:
            self._body = body
        else:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if url := self._held:
            app: Any = self.config.app
            name, version = url[1].decode(), url[2].decode() if url[2] else None
            if reply := app.infer.answer_hit(name, version, self.scope, self._body):
                self._held, self._body = None, b""
                return self._send(reply)
            self._hand_over()
        super().on_message_complete()

    def _may_answer(self) -> bool:
        """Whether a plain 200 may be written now: in its turn, and to a client that is reading."""
        parser = self.parser
        return (
            (self.cycle is None or self.cycle.response_complete)
            and parser.get_method() == b"POST"
            and parser.get_http_version() == "1.1"
            and parser.should_keep_alive()
            and not (self.flow.write_paused or parser.should_upgrade())
        )

    def _send(self, reply: Reply) -> None:
        body, headers = reply
        lines = b"".join([b"%b: %b\r\n" % header for header in headers])
        head = b"HTTP/1.1 200 OK\r\n%bcontent-length: %d\r\n\r\n" % (lines, len(body))
        self.transport.writelines((head, body))
        self._is_idle = True

    def _hand_over(self) -> None:
        body, self._held, self._body = self._body, None, b""
        super().on_headers_complete()
        if body:
            super().on_body(body)

"""uvicorn's HTTP parser, with a limit on the headers, which it would buffer without end."""

import json

from servecore.extras import require

require("uvicorn", extra="serve")
require("httptools", extra="serve")

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol  # noqa: E402

_MOST_HEAD_BYTES = 1 << 16
_ERROR = json.dumps({"error": f"the headers are larger than the limit of {_MOST_HEAD_BYTES} bytes"})
_REFUSAL = (
    "HTTP/1.1 431 Request Header Fields Too Large\r\ncontent-type: application/json\r\n"
    f"content-length: {len(_ERROR)}\r\nconnection: close\r\n\r\n{_ERROR}"
).encode()


class Protocol(HttpToolsProtocol):
    """The limit is checked after each read, so headers may pass it by what one read holds."""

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

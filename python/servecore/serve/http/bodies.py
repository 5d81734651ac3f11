"""Request and response bodies, within limits. Memory is taken only for bytes that have arrived."""

import asyncio
import json
import re
import zlib
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

from servecore.errors import InvalidRequest
from servecore.serve.http.errors import Refusal, brief

Headers = dict[bytes, bytes]

_PATIENCE_SECONDS = 30.0  # for the next piece of a body
_WINDOW_BITS = {"gzip": 31, "deflate": 15}
_INFLATE_BYTES = 1 << 20
_ACCEPTED = re.compile(rb"\b(gzip|deflate)\b(?!\s*;\s*q=0(?:\.0*)?\s*(?:,|$))", re.IGNORECASE)
# Each list or object costs some 30 times its bytes, and real data has few.
_FREE_CONTAINERS = 1 << 16
_BYTES_PER_CONTAINER = 32


def headers_of(scope: Scope) -> Headers:
    """A header that is repeated means the list of its values."""
    if len(headers := dict(scope["headers"])) == len(scope["headers"]):
        return headers
    values: dict[bytes, list[bytes]] = {}
    for name, value in scope["headers"]:
        values.setdefault(name, []).append(value)
    return {name: b", ".join(listed) for name, listed in values.items()}


async def read_body(receive: Receive, headers: Headers, limit: int) -> bytes:
    if (declared := length_in(headers, b"content-length")) and declared > limit:
        raise _too_large("the body", limit)
    pieces, size, clock = [], 0, asyncio.get_running_loop().time
    try:
        async with asyncio.timeout(_PATIENCE_SECONDS) as deadline:
            while (message := await receive())["type"] == "http.request":
                pieces.append(message.get("body", b""))
                if (size := size + len(pieces[-1])) > limit:
                    raise _too_large("the body", limit)
                if not message.get("more_body"):
                    return b"".join(pieces)
                deadline.reschedule(clock() + _PATIENCE_SECONDS)
    except TimeoutError:
        promised = f", but Content-Length is {declared}" if declared else ""
        raise Refusal(408, f"the body stopped after {size} bytes{promised}", closes=True) from None
    raise ClientDisconnect


def length_in(headers: Headers, name: bytes) -> int | None:
    if (text := headers.get(name)) is None:
        return None
    if not text.isdigit() or len(text) > 19:
        raise InvalidRequest(
            f"{name.decode()} must be a number, not {brief(text.decode('latin-1'))}"
        )
    return int(text)


def decompress(body: bytes, headers: Headers, limit: int) -> bytes:
    coding = headers.get(b"content-encoding", b"identity").decode("latin-1").lower()
    if coding == "identity":
        return body
    if coding not in _WINDOW_BITS:
        raise Refusal(415, f"Content-Encoding must be gzip or deflate, not {brief(coding)}")
    stream, pieces, size = zlib.decompressobj(_WINDOW_BITS[coding]), [], 0
    try:
        for start in range(0, len(body), _INFLATE_BYTES):
            unread = body[start : start + _INFLATE_BYTES]
            while piece := stream.decompress(unread, _INFLATE_BYTES):
                if (size := size + len(piece)) > limit:
                    raise _too_large("the decompressed body", limit)
                pieces.append(piece)
                unread = stream.unconsumed_tail
            if stream.unused_data:
                raise InvalidRequest(f"the body goes on after the end of its {coding} stream")
    except zlib.error as error:
        raise InvalidRequest(f"the body is not valid {coding}: {error}") from None
    if not stream.eof:
        raise InvalidRequest(f"the body ends before its {coding} stream does")
    return b"".join(pieces)


def accepted_coding(headers: Headers) -> str | None:
    match = _ACCEPTED.search(headers[b"accept-encoding"]) if b"accept-encoding" in headers else None
    return match[1].decode().lower() if match else None


def compress(body: bytes, coding: str) -> bytes:
    return zlib.compress(body, 1, _WINDOW_BITS[coding])


def parse_object(text: bytes, limit: int) -> dict[str, Any]:
    most = max(_FREE_CONTAINERS, limit // _BYTES_PER_CONTAINER)
    if len(text) > most and text.count(b"[") + text.count(b"{") > most:
        raise Refusal(413, f"the JSON has over {most} brackets; send flat or binary data")
    try:
        parsed = json.loads(text)
    except RecursionError:
        raise InvalidRequest("the JSON is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if type(parsed) is not dict:
        raise InvalidRequest(f"the body must be a JSON object, not {brief(parsed)}")
    return parsed


_JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "a bool",
    int: "an integer",
}


def field(parent: dict[str, Any], name: str, kind: type, default: Any, where: str = "") -> Any:
    """Return a JSON field of this type. A default of `...` makes it required."""
    if type(value := parent.get(name)) is kind:
        return value
    if value is None and default is not ...:
        return default
    found = "it is missing" if value is None else f"it is {brief(value)}"
    raise InvalidRequest(f'"{name}"{where} must be {_JSON_NAMES[kind]}, but {found}')


def _too_large(what: str, limit: int) -> Refusal:
    return Refusal(413, f"{what} is larger than the limit of {limit} bytes")

"""The inference route. It is plain ASGI, because request objects would cost more than a hit."""

import asyncio
import json
import logging
import re
from typing import Any

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from servecore.errors import Error
from servecore.models import Outputs, Repository
from servecore.models.runtime.inference import PendingRequest
from servecore.serve.http import bodies
from servecore.serve.http.errors import Refusal, message_of, status_of
from servecore.serve.http.messages import Head, format_response, parse_head, parse_inputs, parse_raw

log = logging.getLogger("servecore")

Reply = tuple[bytes, list[tuple[bytes, bytes]]]

_FOUND = "servecore.found"  # in a scope: the head, and the result of a lookup that has been counted
_JSON_LENGTH = b"inference-header-content-length"
_NO_CACHE = re.compile(rb"(?:^|,)\s*no-cache\s*(?:,|$)", re.IGNORECASE)
_JSON = b"content-type", b"application/json"
_BINARY = b"content-type", b"application/octet-stream"
_CACHE_STATUS = {
    True: (b"cache-status", b"servecore; hit"),
    False: (b"cache-status", b"servecore; fwd=miss"),
}
_LONG_WORK_BYTES = 1 << 16  # of JSON or compression, beyond which a thread does it
_LONG_WORK_STRINGS = 1 << 11


class Infer:
    def __init__(self, repo: Repository, *, max_body: int, max_queue: int) -> None:
        self._repo, self._max_body, self._max_queue = repo, max_body, max_queue

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        names = scope["path_params"]
        await self.answer(names["name"], names.get("version"), scope, receive, send)

    async def answer(
        self, name: str, version: str | None, scope: Scope, receive: Receive, send: Send
    ) -> None:
        try:
            status, (body, headers) = 200, await self._reply(name, version, scope, receive)
        except ClientDisconnect:
            return
        except Exception as error:
            status, message = status_of(error), message_of(error)
            if status == 500:
                is_known = isinstance(error, Error)
                log.error("a request to %r failed: %r", name, message, exc_info=not is_known)
            body, headers = json.dumps({"error": message}).encode(), [_JSON]
            if isinstance(error, Refusal) and error.closes:
                headers.append((b"connection", b"close"))
        headers.append((b"content-length", b"%d" % len(body)))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def answer_hit(self, name: str, version: str | None, scope: Scope, body: bytes) -> Reply | None:
        """Answer a small hit with no task. For anything else, `answer` must get the same scope."""
        headers = bodies.headers_of(scope)
        if b"content-encoding" in headers or len(body) > self._max_body:
            return None
        try:
            json_length = bodies.length_in(headers, _JSON_LENGTH)
            if json_length == 0 or (json_length or len(body)) > _LONG_WORK_BYTES:
                return None
            if (head := parse_head(body, json_length, self._max_body)).strings > _LONG_WORK_STRINGS:
                return None
            found = self._look_up(name, version, headers, head, parse_inputs(head, body))
            scope[_FOUND] = head, found
            coding = bodies.accepted_coding(headers)
            if isinstance(found, PendingRequest) or _is_long_work(head, found, coding):
                return None
            return _format(name, head, found, coding)
        except Exception:  # `answer` will meet it again, and report it
            return None

    async def _reply(self, name: str, version: str | None, scope: Scope, receive: Receive) -> Reply:
        headers = bodies.headers_of(scope)
        if _FOUND in scope:
            head, found = scope.pop(_FOUND)
        else:
            head, inputs = await self._read(name, version, headers, receive)
            found = self._look_up(name, version, headers, head, inputs)
        if isinstance(found, PendingRequest):
            found = await self._repo._async_run(found, version, self._max_queue)
        coding = bodies.accepted_coding(headers)
        if _is_long_work(head, found, coding):
            return await asyncio.to_thread(_format, name, head, found, coding)
        return _format(name, head, found, coding)

    async def _read(
        self, name: str, version: str | None, headers: bodies.Headers, receive: Receive
    ) -> tuple[Head, dict[str, Any]]:
        json_length = bodies.length_in(headers, _JSON_LENGTH)
        body = await bodies.read_body(receive, headers, self._max_body)
        if b"content-encoding" in headers:
            body = await asyncio.to_thread(bodies.decompress, body, headers, self._max_body)
        if json_length == 0:
            with self._repo.acquire(name, version) as held:
                head, inputs = parse_raw(body, held.model.signature)
        elif (json_length or len(body)) > _LONG_WORK_BYTES:
            head = await asyncio.to_thread(parse_head, body, json_length, self._max_body)
            inputs = await asyncio.to_thread(parse_inputs, head, body)
        elif (head := parse_head(body, json_length, self._max_body)).strings > _LONG_WORK_STRINGS:
            inputs = await asyncio.to_thread(parse_inputs, head, body)
        else:
            inputs = parse_inputs(head, body)
        return head, inputs

    def _look_up(
        self,
        name: str,
        version: str | None,
        headers: bodies.Headers,
        head: Head,
        inputs: dict[str, Any],
    ) -> Outputs | PendingRequest:
        fresh = b"cache-control" in headers and bool(_NO_CACHE.search(headers[b"cache-control"]))
        return self._repo._look_up(name, version, inputs, head.outputs, head.parameters, fresh)


def _is_long_work(head: Head, outputs: Outputs, coding: str | None) -> bool:
    """Copying numbers is quick at any size. JSON, compression and many strings are not."""
    size = 0
    for array in outputs.values():
        if getattr(array.dtype, "kind", "f") in "OSUT":  # PyTorch's dtypes have no kind
            if array.size > _LONG_WORK_STRINGS:
                return True
            size += sum(map(len, array.flat))
        else:
            size += array.nbytes
    return size > _LONG_WORK_BYTES and (coding is not None or not head.is_all_binary)


def _format(name: str, head: Head, outputs: Outputs, coding: str | None) -> Reply:
    body, json_length = format_response(name, head, outputs)
    headers = [_CACHE_STATUS[outputs.cached], _JSON if json_length is None else _BINARY]
    if json_length is not None:
        headers.append((_JSON_LENGTH, b"%d" % json_length))
    if coding:
        body = bodies.compress(body, coding)
        headers.append((b"content-encoding", coding.encode()))
    return body, headers

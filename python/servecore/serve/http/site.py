"""What one listening socket of `servecore serve` answers, and who may ask."""

import asyncio
import dataclasses
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from servecore.serve.errors import brief
from servecore.serve.http import bodies
from servecore.serve.http.app import App
from servecore.serve.http.bodies import Body, Headers
from servecore.serve.http.infer import JSON_LENGTH, PendingReply, Reply, error_reply
from servecore.serve.http.statuses import HttpError
from servecore.serve.security import is_authorized

_PLAIN_INFER_URL = re.compile(rb"/v2/models/([\w.-]+)(?:/versions/(\d+))?/infer")
_HEALTH_PATHS = ("/v2/health/live", "/v2/health/ready")
_MAX_REMEMBERED_URLS = 1024


@dataclasses.dataclass(frozen=True, slots=True)
class _Target:
    path: str
    is_served: bool
    model: tuple[str, str | None] | None  # the name and version, if it is an inference's URL


class Site:
    """Serves the paths of `app` for which `serves(path)` holds."""

    def __init__(self, app: App, token: bytes | None, serves: Callable[[str], bool]) -> None:
        self.max_body = app.max_body
        self._app, self._token, self._serves = app, token, serves
        self._targets: dict[bytes, _Target] = {}

    def check(self, url: bytes, headers: Headers) -> None:
        """Raise if a request is to be refused before its body is read."""
        if self._token is not None and not (
            is_authorized(self._token, headers.get(b"authorization"))
            or (self._target(url).path in _HEALTH_PATHS and not _has_body(headers))
        ):
            raise HttpError(
                401, "this needs the header Authorization: Bearer, and the server's token"
            )
        bodies.check_size(int(headers.get(b"content-length", 0)), self.max_body)
        if b"expect" in headers:
            bodies.length_in(headers, JSON_LENGTH)

    def answer(
        self, method: bytes, url: bytes, headers: Headers, body: Body
    ) -> Reply | PendingReply:
        """Inference skips ASGI, whose call costs several times a cache hit. Never raises."""
        target = self._targets.get(url) or self._target(url)
        if not target.is_served:
            return error_reply(
                "", HttpError(404, f"Not Found: {method.decode()} {brief(target.path)}")
            )
        if (model := target.model) and method == b"POST":
            return self._app.infer.start(model[0], model[1], headers, body)
        return self._call_app(method, target.path, headers, body)

    def _target(self, url: bytes) -> _Target:
        raw_path = re.sub(rb"^https?://[^/]*", b"", url).partition(b"?")[0]
        path, model = unquote(raw_path.decode("latin-1")), None
        if match := _PLAIN_INFER_URL.fullmatch(raw_path):
            model = match[1].decode(), match[2].decode() if match[2] else None
        target = _Target(path, self._serves(path), model)
        if model and len(url) < 512:
            if len(self._targets) >= _MAX_REMEMBERED_URLS:
                self._targets.clear()
            self._targets[url] = target
        return target

    async def _call_app(self, method: bytes, path: str, headers: Headers, body: Body) -> Reply:
        scope = {
            "type": "http",
            "asgi": {"version": "3.0", "spec_version": "2.4"},
            "method": method.decode(),
            "path": path,
            "query_string": b"",
            "headers": list(headers.items()),
        }
        unread = [{"type": "http.request", "body": body}]
        sent: list[Any] = []

        async def receive() -> Any:
            return unread.pop() if unread else await asyncio.Future()

        async def send(message: Any) -> None:
            sent.append(message)

        await self._app(scope, receive, send)
        start, *pieces = sent
        kept = [header for header in start["headers"] if header[0] != b"content-length"]
        return start["status"], kept, b"".join([piece.get("body", b"") for piece in pieces])


def _has_body(headers: Headers) -> bool:
    return int(headers.get(b"content-length", 0)) > 0 or b"transfer-encoding" in headers

"""The ASGI app and its routes."""

import asyncio
import json
import re
from collections.abc import Callable
from typing import Any

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from servecore.cache.size import parse_size
from servecore.errors import Error
from servecore.extras import require
from servecore.metrics import Collector
from servecore.models import Repository
from servecore.serve.errors import brief, message_of
from servecore.serve.http import bodies
from servecore.serve.http.control import decoded_file, parse_control
from servecore.serve.http.infer import InferRoute
from servecore.serve.http.json_fields import field
from servecore.serve.http.openai import OpenAiRoutes
from servecore.serve.http.statuses import HttpError, status_of
from servecore.serve.reports import Report
from servecore.serve.service import Service

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")


def create_app(
    repo: Repository,
    *,
    max_body: int | str = "64MiB",
    max_queue: int = 256,
    strict_readiness: bool = True,
    allow_load_overrides: bool = False,
) -> Starlette:
    """Return an ASGI app that serves a repository. The caller must close the repository.

    `max_body` limits a request body, both as sent and decompressed. Each version accepts
    `max_queue` cache misses at a time, and any more get 503. `allow_load_overrides` lets a load
    request include its own config and files, which lets any client run code on this host.
    """
    service = Service(
        repo,
        max_queue=max_queue,
        strict_readiness=strict_readiness,
        allow_load_overrides=allow_load_overrides,
    )
    limit = parse_size(max_body, "max_body")
    routes = _ControlRoutes(service, Collector(repo.cache, repo), limit)
    return App(routes.all() + OpenAiRoutes(service, limit).all(), service, limit)


class App(Starlette):
    def __init__(self, routes: list[Route], service: Service, max_body: int) -> None:
        infer = InferRoute(service, max_body=max_body)
        routes += [Route(f"{path}/infer", infer, methods=["POST"]) for path in _MODEL_PATHS]
        errors = Error, HttpError, HTTPException, ClientDisconnect, Exception
        super().__init__(routes=routes, exception_handlers=dict.fromkeys(errors, _error_response))
        self.router.redirect_slashes = False  # a redirect would trust the request's Host header
        self.infer, self.service, self.max_body = infer, service, max_body

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Inference skips the router, unless there is middleware that it must pass through."""
        if scope.get("method") == "POST" and not self.user_middleware:
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if match := _INFER_PATH.fullmatch(path):
                return await self.infer.handle(match[1], match[2], scope, receive, send)
        await super().__call__(scope, receive, send)


class _ControlRoutes:
    """Every route but inference. Starlette runs those that are not `async` on a thread."""

    def __init__(self, service: Service, collector: Collector, max_body: int) -> None:
        self._service, self._max_body = service, max_body
        self._prometheus = require("prometheus_client", extra="serve")
        self._registry = self._prometheus.CollectorRegistry()
        self._registry.register(collector)

    def all(self) -> list[Route]:
        service = self._service
        routes = [
            Route("/v2", self.server_metadata),
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/v2/models/stats", lambda _: _json(service.statistics(None, None))),
            Route("/v2/repository/index", self.index, methods=["POST"]),
            Route("/v2/repository/models/{name}/load", self.load, methods=["POST"]),
            Route("/v2/repository/models/{name}/unload", self.unload, methods=["POST"]),
            Route("/metrics", self.metrics),
        ]
        for path in _MODEL_PATHS:
            routes += [
                Route(path, _model_report(service.model_metadata)),
                Route(f"{path}/ready", self.model_ready),
                Route(f"{path}/config", _model_report(service.model_config)),
                Route(f"{path}/stats", _model_report(service.statistics)),
            ]
        return routes

    async def server_metadata(self, request: Request) -> Response:
        return _json(self._service.server_metadata())

    async def live(self, request: Request) -> Response:
        return _json({"live": True})

    async def ready(self, request: Request) -> Response:
        ready = self._service.is_ready()
        return _json({"ready": ready}, 200 if ready else 400)

    async def model_ready(self, request: Request) -> Response:
        name, version = request.path_params["name"], request.path_params.get("version")
        ready = self._service.is_model_ready(name, version)
        return _json({"name": name, "ready": ready}, 200 if ready else 400)

    def metrics(self, request: Request) -> Response:
        text = self._prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def index(self, request: Request) -> Response:
        ready_only = field(await self._body(request), "ready", bool, False)
        return _json(await self._service.index(ready_only=ready_only))

    async def load(self, request: Request) -> Response:
        parameters = await self._control_parameters(request)
        uploads = [name for name in parameters if name.startswith("file:")]
        config = field(parameters, "config", str, None)
        self._service.check_control(with_overrides=bool(uploads) or config is not None)
        files = await asyncio.to_thread(
            lambda: {name.removeprefix("file:"): decoded_file(parameters, name) for name in uploads}
        )
        await self._service.load(request.path_params["name"], config=config, files=files)
        return Response()

    async def unload(self, request: Request) -> Response:
        parameters = await self._control_parameters(request)
        dependents = field(parameters, "unload_dependents", bool, False)
        await self._service.unload(request.path_params["name"], dependents=dependents)
        return Response()

    async def _control_parameters(self, request: Request) -> dict[str, Any]:
        self._service.check_control()
        parameters: dict[str, Any] = field(await self._body(request), "parameters", dict, {})
        return parameters

    async def _body(self, request: Request) -> dict[str, Any]:
        headers = bodies.headers_of(request.scope)
        body = await bodies.read_body(request.receive, headers, self._max_body)

        def parse() -> dict[str, Any]:
            return parse_control(bodies.decompress(body, headers, self._max_body))

        return await asyncio.to_thread(parse) if body else {}


def _model_report(report: Callable[[str, str | None], Report]) -> Callable[[Request], Response]:
    return lambda request: _json(
        report(request.path_params["name"], request.path_params.get("version"))
    )


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}"
        response = _json({"error": message}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    response = _json({"error": message_of(error)}, status_of(error))
    if isinstance(error, HttpError) and error.closes:
        response.headers["connection"] = "close"
    return response

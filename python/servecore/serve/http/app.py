"""The routes."""

import asyncio
import base64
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

import servecore
from servecore.cache.size import parse_size
from servecore.errors import Error, InvalidRequest, ModelUnavailable
from servecore.extras import require
from servecore.metrics import Collector
from servecore.models import ModelState, Repository
from servecore.models.config import with_defaults
from servecore.serve import reports
from servecore.serve.http import bodies
from servecore.serve.http.errors import Refusal, brief, message_of, status_of
from servecore.serve.http.infer import Infer

_MODEL_PATHS = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
_INFER_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer")
_EXTENSIONS = (
    "binary_tensor_data",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "statistics",
)


def create_app(
    repo: Repository,
    *,
    max_body: int | str = "64MiB",
    max_queue: int = 256,
    strict_readiness: bool = True,
    allow_load_overrides: bool = False,
) -> Starlette:
    """Return an ASGI app that serves a repository, which stays the caller's to close.

    A body, or its decompressed form, may have `max_body` bytes. Each version takes `max_queue`
    misses at a time, and answers 503 to more. `allow_load_overrides` lets a load call bring its
    own config and files, and so run any code here.
    """
    if not isinstance(repo, Repository):
        raise TypeError(f"repo must be a servecore.Repository, not {type(repo).__name__}")
    if max_queue < 1:
        raise ValueError(f"max_queue must be 1 or more, not {max_queue}")
    limit = parse_size(max_body, "max_body")
    routes = _Routes(repo, limit, strict_readiness, allow_load_overrides)
    return _App(routes.all(), Infer(repo, max_body=limit, max_queue=max_queue))


class _App(Starlette):
    def __init__(self, routes: list[Route], infer: Infer) -> None:
        routes += [Route(f"{path}/infer", infer, methods=["POST"]) for path in _MODEL_PATHS]
        errors = Error, Refusal, HTTPException, ClientDisconnect, Exception
        super().__init__(routes=routes, exception_handlers=dict.fromkeys(errors, _error_response))
        self.router.redirect_slashes = False  # it would send a client to any Host that it names
        self.infer = infer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Inference skips the router, unless there is middleware that it must pass through."""
        if scope.get("method") == "POST" and not self.user_middleware:
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if match := _INFER_PATH.fullmatch(path):
                return await self.infer.answer(match[1], match[2], scope, receive, send)
        await super().__call__(scope, receive, send)


class _Routes:
    def __init__(self, repo: Repository, limit: int, strict: bool, allow_overrides: bool) -> None:
        self._repo, self._limit = repo, limit
        self._strict, self._allow_overrides = strict, allow_overrides
        self._prometheus = require("prometheus_client", extra="serve")
        self._registry = self._prometheus.CollectorRegistry()
        self._registry.register(Collector(repo.cache, repo))

    def all(self) -> list[Route]:
        repo = self._repo
        routes = [
            Route("/v2", self.server_metadata),
            Route("/v2/health/live", self.live),
            Route("/v2/health/ready", self.ready),
            Route("/v2/models/stats", lambda _: _json(reports.statistics(repo, None, None))),
            Route("/v2/repository/index", self.index, methods=["POST"]),
            Route("/v2/repository/models/{name}/load", self.load, methods=["POST"]),
            Route("/v2/repository/models/{name}/unload", self.unload, methods=["POST"]),
            Route("/metrics", self.metrics),
        ]
        for path in _MODEL_PATHS:
            routes += [
                Route(path, self._report(reports.metadata)),
                Route(f"{path}/ready", self.model_ready),
                Route(f"{path}/config", self._report(_config)),
                Route(f"{path}/stats", self._report(reports.statistics)),
            ]
        return routes

    async def server_metadata(self, request: Request) -> Response:
        version = servecore.__version__
        return _json({"name": "servecore", "version": version, "extensions": _EXTENSIONS})

    async def live(self, request: Request) -> Response:
        return _json({"live": True})

    async def ready(self, request: Request) -> Response:
        ready = not self._repo.stopped and (not self._strict or reports.is_ready(self._repo))
        return _json({"ready": ready}, 200 if ready else 400)

    async def model_ready(self, request: Request) -> Response:
        name, version = request.path_params["name"], request.path_params.get("version")
        ready = not self._repo.stopped and self._repo.state(name, version) is ModelState.READY
        return _json({"name": name, "ready": ready}, 200 if ready else 400)

    def metrics(self, request: Request) -> Response:
        text = self._prometheus.generate_latest(self._registry)
        return Response(text, media_type="text/plain; version=0.0.4")

    async def index(self, request: Request) -> Response:
        ready_only = bodies.field(await self._body(request), "ready", bool, False)
        rows = await asyncio.to_thread(reports.index, self._repo)
        return _json([row for row in rows if not ready_only or row.get("state") == "READY"])

    async def load(self, request: Request) -> Response:
        parameters = await self._control_parameters(request)
        uploads = [name for name in parameters if name.startswith("file:")]
        config = bodies.field(parameters, "config", str, None)
        if (uploads or config is not None) and not self._allow_overrides:
            raise Refusal(
                403, "a load may bring a config or files only with --allow-load-overrides"
            )

        def start() -> Any:
            files = {name.removeprefix("file:"): _decoded(parameters, name) for name in uploads}
            return self._repo.load(request.path_params["name"], config=config, files=files)

        try:
            await asyncio.shield(asyncio.wrap_future(await asyncio.to_thread(start)))
        except ModelUnavailable as error:
            raise Refusal(400, str(error)) from None
        return Response()

    async def unload(self, request: Request) -> Response:
        parameters, names = await self._control_parameters(request), [request.path_params["name"]]
        if bodies.field(parameters, "unload_dependents", bool, False):
            names += self._repo._spare_members(names[0])
        unloads = [asyncio.wrap_future(self._repo.unload(name)) for name in names]
        await asyncio.shield(asyncio.gather(*unloads))
        return Response()

    def _report(self, make: Callable[..., reports.Report]) -> Callable[[Request], Response]:
        return lambda request: _json(
            make(self._repo, request.path_params["name"], request.path_params.get("version"))
        )

    async def _control_parameters(self, request: Request) -> dict[str, Any]:
        if self._repo.control != "explicit":
            raise Refusal(
                400, f'loads and unloads need explicit model control, not "{self._repo.control}"'
            )
        parameters: dict[str, Any] = bodies.field(await self._body(request), "parameters", dict, {})
        return parameters

    async def _body(self, request: Request) -> dict[str, Any]:
        headers = bodies.headers_of(request.scope)
        body = await bodies.read_body(request.receive, headers, self._limit)

        def parse() -> dict[str, Any]:
            return bodies.parse_object(bodies.decompress(body, headers, self._limit), self._limit)

        return await asyncio.to_thread(parse) if body else {}


def _config(repo: Repository, name: str, version: str | None) -> reports.Report:
    return with_defaults(repo.config(name, version))


def _decoded(parameters: dict[str, Any], name: str) -> bytes:
    text = bodies.field(parameters, name, str, ...)
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise InvalidRequest(f"the parameter {brief(name)} is not base64") from None


def _json(content: object, status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{error.detail}: {request.method} {brief(request.scope['path'])}"
        response = _json({"error": message}, error.status_code)
        response.headers.update(error.headers or {})
        return response
    response = _json({"error": message_of(error)}, status_of(error))
    if isinstance(error, Refusal) and error.closes:
        response.headers["connection"] = "close"
    return response

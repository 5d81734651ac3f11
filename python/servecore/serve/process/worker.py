"""One process of `servecore serve`: a repository, and the servers in front of it."""

import asyncio
import contextlib
import dataclasses
import gc
import logging
import os
import resource
import signal
import socket
import sys
from collections.abc import Callable, Coroutine
from typing import Any

from servecore.cache import Cache
from servecore.errors import ModelUnavailable
from servecore.extras import require
from servecore.malloc import keep_freed_memory
from servecore.models import Repository
from servecore.serve.http.app import App, create_app
from servecore.serve.http.server import HttpServer, Limits
from servecore.serve.http.site import Site
from servecore.serve.process.model_table import model_table
from servecore.serve.security import Tls

log = logging.getLogger("servecore")

_Stop = Callable[[float], Coroutine[Any, Any, None]]  # stops a server within so many seconds

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_MIN_CLOSE_SECONDS = 10
# Above the number of objects that a full queue has. At Python's default, waiting requests start one
# collection after another, which takes a fifth of a miss's time.
_GC_THRESHOLD = 20_000
_SPARE_DESCRIPTORS = 256  # for models, tiers and logs


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    host: str
    port: int
    workers: int
    exit_on_error: bool
    exit_timeout: float
    log_verbose: bool
    allow_metrics: bool
    metrics_port: int | None  # a port for /metrics alone
    http_tls: Tls | None
    grpc_host: str
    grpc_port: int | None  # None turns gRPC off
    grpc_tls: Tls | None
    token: bytes | None = dataclasses.field(repr=False)
    max_connections: int
    header_timeout: float
    max_bytes_in_flight: int
    access_log: bool
    # The keyword arguments of `Cache`, `Repository` and `create_app`.
    cache: dict[str, Any] | None = dataclasses.field(repr=False)
    repository: dict[str, Any]
    app: dict[str, Any]

    @property
    def close_timeout(self) -> float:
        """How long finalising the models may take, after requests have had `exit_timeout`."""
        return max(self.exit_timeout, _MIN_CLOSE_SECONDS)


@dataclasses.dataclass(frozen=True, slots=True)
class Listeners:
    """The sockets that the parent has bound. Every worker accepts on them."""

    http: socket.socket
    metrics: socket.socket | None
    grpc: str | None  # an address, since gRPC binds its own socket

    def close(self) -> None:
        for listener in self.http, self.metrics:
            if listener:
                listener.close()


def run(settings: Settings, listeners: Listeners, on_ready: Callable[[str], None]) -> None:
    """Serve until a stop signal. `on_ready` gets a table of the models once they are loaded."""
    uvloop = require("uvloop", extra="serve")
    log_to_stderr(settings)
    keep_freed_memory()
    gc.set_threshold(_GC_THRESHOLD)
    _raise_descriptor_limit()  # models may need some too
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(0))
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(Cache(**settings.cache)) if settings.cache else None
        repo = Repository(cache=cache, **settings.repository)
        timeout = settings.close_timeout
        stack.callback(lambda: _close(repo, timeout))
        stack.callback(listeners.close)  # closed first, so that no connections queue up
        app = create_app(repo.__enter__(), **settings.app)
        if settings.exit_on_error and (failures := repo.failures()):
            raise ModelUnavailable(
                f"these models failed to load: {', '.join(map(repr, failures))}. To serve the "
                f"others, pass --exit-on-error=false.\n{model_table(repo)}"
            )
        assert isinstance(app, App)
        with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
            runner.run(_serve(settings, listeners, app, lambda: on_ready(model_table(repo))))
        if repo.inflight():  # these requests have already had `exit_timeout`
            timeout = 0.1


async def _serve(
    settings: Settings, listeners: Listeners, app: App, on_ready: Callable[[], None]
) -> None:
    loop, stopping = asyncio.get_running_loop(), asyncio.Event()

    def stop(*_: object) -> None:
        if not loop.is_closed():
            loop.call_soon_threadsafe(stopping.set)

    for number in STOP_SIGNALS:
        signal.signal(number, stop)
    protocols = 2 if listeners.grpc else 1
    limits = Limits(
        max_connections=min(settings.max_connections, _raise_descriptor_limit() // protocols),
        header_timeout=settings.header_timeout,
        max_bytes_in_flight=settings.max_bytes_in_flight,
        access_log=settings.access_log,
    )
    http, tls = HttpServer(limits), settings.http_tls.context() if settings.http_tls else None
    site = Site(app, settings.token, lambda path: settings.allow_metrics or path != "/metrics")
    await http.listen(listeners.http, site, tls)
    if listeners.metrics:
        await http.listen(listeners.metrics, Site(app, settings.token, "/metrics".__eq__), tls)
    stops: list[_Stop] = [http.stop]
    if listeners.grpc:
        stops.append(await _start_grpc(settings, listeners.grpc, app, limits))
    on_ready()
    await stopping.wait()
    await asyncio.gather(*(stop(settings.exit_timeout) for stop in stops))


async def _start_grpc(settings: Settings, address: str, app: App, limits: Limits) -> _Stop:
    from servecore.serve.grpc.server import GrpcServer, Options  # an extra of its own

    options = Options(
        address=address,
        shares_port=settings.workers > 1,
        tls=settings.grpc_tls,
        token=settings.token,
        max_message=app.max_body,
        max_bytes_in_flight=limits.max_bytes_in_flight,
        stream_depth=settings.app["max_queue"],
        max_connections=limits.max_connections,
        handshake_timeout=limits.header_timeout,
        access_log=limits.access_log,
    )
    await (server := GrpcServer(app.service, options)).start()
    return server.stop


def _raise_descriptor_limit() -> int:
    """Return how many connections the process can then have."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    return max(hard - _SPARE_DESCRIPTORS, hard // 2)


def log_to_stderr(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
    log.setLevel(logging.DEBUG if settings.log_verbose else logging.INFO)


def _close(repo: Repository, timeout: float) -> None:
    try:
        repo.close(timeout)
    except TimeoutError as error:
        log.error("exiting with work unfinished: %s", error)
        os._exit(1)  # the interpreter would wait for those threads

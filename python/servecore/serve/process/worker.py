"""One process of `servecore serve`: a repository behind uvicorn."""

import contextlib
import dataclasses
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from typing import Any

from servecore.cache import Cache
from servecore.errors import ModelUnavailable
from servecore.extras import require
from servecore.malloc import keep_freed_memory
from servecore.models import Repository
from servecore.serve import reports
from servecore.serve.http.app import create_app
from servecore.serve.http.protocol import Protocol

log = logging.getLogger("servecore")

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_KEEP_ALIVE_SECONDS = 600  # longer than in clients and load balancers, so that they close first
_MIN_CLOSE_SECONDS = 10


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Settings:
    host: str
    port: int
    workers: int
    exit_on_error: bool
    exit_timeout: float
    # The keyword arguments of `Cache`, `Repository` and `create_app`.
    cache: dict[str, Any] | None = dataclasses.field(repr=False)
    repository: dict[str, Any]
    app: dict[str, Any]

    @property
    def close_timeout(self) -> float:
        """How long finalising the models may take, after requests have had `exit_timeout`."""
        return max(self.exit_timeout, _MIN_CLOSE_SECONDS)


def run(settings: Settings, listener: socket.socket, on_ready: Callable[[str], None]) -> None:
    """Serve until a stop signal. `on_ready` gets a table of the models once they are loaded."""
    uvicorn = require("uvicorn", extra="serve")
    log_to_stderr()
    keep_freed_memory()
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *_: sys.exit(0))
    with contextlib.ExitStack() as stack:
        cache = stack.enter_context(Cache(**settings.cache)) if settings.cache else None
        repo = Repository(cache=cache, **settings.repository)
        timeout = settings.close_timeout
        stack.callback(lambda: _close(repo, timeout))
        stack.enter_context(listener)  # closed first, so that no connections queue up
        app = create_app(repo.__enter__(), **settings.app)
        if settings.exit_on_error and (failures := repo.failures()):
            raise ModelUnavailable(
                f"these models failed to load: {', '.join(map(repr, failures))}. To serve the "
                f"others, pass --exit-on-error=false.\n{model_table(repo)}"
            )
        config = uvicorn.Config(
            app,
            http=Protocol,
            log_config=None,
            access_log=False,
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            date_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.exit_timeout,
        )
        server = uvicorn.Server(config)
        for number in STOP_SIGNALS:  # uvicorn replaces these while it runs, then calls them
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        listener.listen(config.backlog)
        on_ready(model_table(repo))
        server.run([listener])
        if repo.inflight():  # these requests have already had `exit_timeout`
            timeout = 0.1


def log_to_stderr() -> None:
    logging.basicConfig(format="%(asctime)s %(process)d %(levelname)s %(message)s")
    log.setLevel(logging.INFO)


def model_table(repo: Repository) -> str:
    rows = [("Model", "Version", "Status")]
    for row in reports.index(repo):
        if "state" in row:
            reason = f": {' '.join(row['reason'].split())}" if "reason" in row else ""
            rows.append((row["name"], row.get("version", ""), row["state"] + reason))
    name, version = (max(len(row[column]) for row in rows) for column in (0, 1))
    text = "\n".join(f"{row[0]:<{name}}  {row[1]:<{version}}  {row[2]}" for row in rows)
    return text.encode(errors="backslashreplace").decode()  # a folder's name may be any bytes


def _close(repo: Repository, timeout: float) -> None:
    try:
        repo.close(timeout)
    except TimeoutError as error:
        log.error("exiting with work unfinished: %s", error)
        os._exit(1)  # the interpreter would wait for those threads

"""Runs the server in this process, or in workers that share a socket, a cache and statistics."""

import contextlib
import dataclasses
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from servecore.cache.shared import segment
from servecore.errors import Error, ModelUnavailable
from servecore.serve.process import ports, shared_files, worker
from servecore.serve.process.worker import STOP_SIGNALS, Listeners, Settings

log = logging.getLogger("servecore")

_RESTART_SECONDS = 1  # the shortest time between a worker's start and its replacement's
_GRACE_SECONDS = 15  # added to a worker's own timeouts, for it to flush its cache's writes


def serve(settings: Settings) -> int:
    """Serve until a stop signal, and return the exit status."""
    shared_files.remove_abandoned()
    with contextlib.ExitStack() as stack:
        http, metrics = stack.enter_context(ports.bind(settings.host, settings.port)), None
        if settings.allow_metrics and settings.metrics_port is not None:
            metrics = stack.enter_context(ports.bind(settings.host, settings.metrics_port))
        grpc = None
        if settings.grpc_port is not None:
            grpc = stack.enter_context(ports.reserve(settings.grpc_host, settings.grpc_port))
        listeners = Listeners(http, metrics, grpc)
        scheme = "https" if settings.http_tls else "http"
        lines = [f"Metrics on {scheme}://{ports.address_of(metrics)}/metrics"] if metrics else []
        if grpc:
            lines.append(f"Serving gRPC on {grpc}{' with TLS' if settings.grpc_tls else ''}")
        lines.append(f"Serving on {scheme}://{ports.address_of(http)}")

        def announce(table: str) -> None:
            print(table, *lines, sep="\n", flush=True)

        if settings.workers == 1:
            worker.run(settings, listeners, announce)
            return 0
        worker.log_to_stderr(settings)
        for number in STOP_SIGNALS:
            signal.signal(number, _exit_once)
        with _sharing(settings) as shared:
            pool = _Pool(shared, listeners)
            try:
                announce(pool.start())
                pool.replace_dead_workers()
            except SystemExit:
                pass
            finally:
                status = pool.stop()
            return status


def _exit_once(*_: object) -> None:
    _ignore_stop_signals()
    sys.exit(0)


def _ignore_stop_signals() -> None:
    """A second signal would interrupt the wait for the workers to exit."""
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


@contextlib.contextmanager
def _sharing(settings: Settings) -> Iterator[Settings]:
    with contextlib.ExitStack() as stack:
        cache, stats_dir = settings.cache, stack.enter_context(shared_files.temporary_stats_dir())
        if cache:
            cache = cache | {"shared": stack.enter_context(shared_files.temporary_segment())}
        repository = settings.repository | {"stats_dir": stats_dir}
        yield dataclasses.replace(settings, cache=cache, repository=repository)


def _shared_paths(settings: Settings) -> list[Path]:
    segments = [segment.path_of(settings.cache["shared"])] if settings.cache else []
    return [settings.repository["stats_dir"], *segments]


@dataclasses.dataclass(frozen=True, slots=True)
class _Worker:
    process: Any
    status: multiprocessing.connection.Connection  # "ready:TABLE", or ":ERROR"
    started_at: float


class _Pool:
    def __init__(self, settings: Settings, listeners: Listeners) -> None:
        self._settings, self._listeners = settings, listeners
        self._workers: list[_Worker] = []

    def start(self) -> str:
        """Return the table of models once every worker is ready."""
        for _ in range(self._settings.workers):
            self._spawn(self._settings)
        for started in self._workers:
            try:
                is_ready, text = started.status.recv_bytes().decode().split(":", 1)
            except EOFError:
                is_ready, text = "", "a worker died as it was starting"
            if not is_ready:
                raise ModelUnavailable(text)
        return text

    def replace_dead_workers(self) -> None:
        # A model that has broken since start-up must not stop a new worker serving the others.
        settings = dataclasses.replace(self._settings, exit_on_error=False)
        while True:
            sentinels = {one.process.sentinel: one for one in self._workers}
            for sentinel in multiprocessing.connection.wait(sentinels):
                dead = sentinels[sentinel]
                dead.process.join()
                self._workers.remove(dead)
                dead.status.close()
                log.error("worker %d ended with %d", dead.process.pid, dead.process.exitcode)
                time.sleep(max(0, dead.started_at + _RESTART_SECONDS - time.monotonic()))
                self._spawn(settings)

    def stop(self) -> int:
        _ignore_stop_signals()
        self._listeners.close()
        started = [one.process for one in self._workers if one.process.pid]
        for process in started:
            process.terminate()
        timeout = self._settings.exit_timeout + self._settings.close_timeout + _GRACE_SECONDS
        deadline = time.monotonic() + timeout
        for process in started:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()
        return int(any(process.exitcode not in (0, -signal.SIGTERM) for process in started))

    def _spawn(self, settings: Settings) -> None:
        context = multiprocessing.get_context("spawn")
        reader, writer = context.Pipe(duplex=False)
        process = context.Process(target=_run_worker, args=(settings, self._listeners, writer))
        # Recorded before it starts, so that `stop` finds it whenever a signal arrives.
        self._workers.append(_Worker(process, reader, time.monotonic()))
        with writer:
            process.start()


def _run_worker(settings: Settings, listeners: Listeners, status: Any) -> None:
    parent, orphaned = multiprocessing.parent_process(), threading.Event()
    assert parent is not None

    def stop_with_parent() -> None:
        parent.join()
        orphaned.set()
        os.kill(os.getpid(), signal.SIGTERM)

    def report(text: str) -> None:
        """Send from a thread: nobody reads a replacement worker's pipe, so it may fill."""
        data = text.encode(errors="backslashreplace")
        threading.Thread(target=status.send_bytes, args=(data,), daemon=True).start()

    threading.Thread(target=stop_with_parent, name="servecore-parent", daemon=True).start()
    try:
        with shared_files.holding(*_shared_paths(settings)):
            worker.run(settings, listeners, lambda table: report(f"ready:{table}"))
    except (Error, OSError, ValueError) as error:
        log.error("this worker cannot start: %s", str(error).partition("\n")[0])
        status.send_bytes(f":{error}".encode(errors="backslashreplace"))
        sys.exit(1)
    finally:
        if orphaned.is_set():
            shared_files.remove(*_shared_paths(settings))

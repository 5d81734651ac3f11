"""Carries out loads and unloads, and swaps versions without interrupting requests.

The lock guards only the records: no loader, hook, finaliser or future's callback runs under it.
Requests do not take it. They read `_routes`, whose values are replaced whole and never changed.
"""

import concurrent.futures
import logging
import threading
import weakref
from collections import Counter
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, Self, overload

from servecore.errors import Error, ModelNotFound, ModelUnavailable
from servecore.models.lifecycle.collector import Collector
from servecore.models.lifecycle.load_attempt import LoadAttempt
from servecore.models.lifecycle.load_queue import LoadQueue, Postponed
from servecore.models.lifecycle.loaded_version import Handle, LoadedVersion
from servecore.models.lifecycle.record import ModelRecord
from servecore.models.lifecycle.states import (
    ModelState,
    Version,
    VersionState,
    plan,
    version_number,
)
from servecore.models.tracebacks import indented_traceback

log = logging.getLogger("servecore")

States = dict[str, dict[int, VersionState]]


class Supervisor:
    """The base of `Lifecycle` and `Repository`."""

    def __init__(self, load_threads: int) -> None:
        if not isinstance(load_threads, int) or load_threads < 1:
            raise ValueError(f"load_threads must be 1 or more, not {load_threads!r}")
        self._load_queue = LoadQueue(load_threads)
        self._records = self._load_queue.records
        # By model name, and then by version number. The key None maps to the latest version.
        self._routes: dict[str, dict[int | None, LoadedVersion]] = {}
        self._stopped = False
        self._finalisers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._collector = Collector()

    @property
    def stopped(self) -> bool:
        return self._stopped

    def unload(self, name: str) -> Future[None]:
        """Stop serving a model. The future completes once its last instance is finalised."""
        return self._load_queue.submit(name, self._run_unload)

    def acquire(self, name: str, version: Version = None) -> Handle:
        """Hold a ready version, by default the latest, until the handle is released."""
        return Handle(partial(self._route, name, version))

    def state(self, name: str, version: Version = None) -> ModelState:
        number = version_number(version)
        with self._lock:
            record = self._records.get(name)
            return record.state(number, self._states_of(record)) if record else ModelState.UNKNOWN

    @overload
    def states(self) -> States: ...
    @overload
    def states(self, name: str) -> dict[int, VersionState]: ...
    def states(self, name: str | None = None) -> Any:
        """Return the state of each version of every model, or of the named one."""
        with self._lock:
            if name is not None:
                record = self._records.get(name) or ModelRecord(name)
                return record.with_ended(self._states_of(record))
            known = sorted(self._records.items())
            return {name: self.states(name) for name, record in known if not record.is_blank()}

    def live_states(self, *, strict: bool = False) -> States:
        """Return the loading, ready and unloading versions, or with `strict`, the ready ones."""

        def is_live(state: ModelState) -> bool:
            return state is ModelState.READY if strict else state is not ModelState.UNAVAILABLE

        with self._lock:
            live = {
                name: {
                    v: known for v, known in self._states_of(record).items() if is_live(known.state)
                }
                for name, record in sorted(self._records.items())
            }
        return {name: versions for name, versions in live.items() if versions}

    def failures(self) -> dict[str, str]:
        """Return the reason for the failure, for each model whose last load failed."""
        with self._lock:
            return {name: r.failure for name, r in sorted(self._records.items()) if r.failure}

    def inflight(self) -> dict[tuple[str, int], int]:
        """Return how many requests hold each version, leaving out those with none."""
        counts: Counter[tuple[str, int]] = Counter()
        with self._lock:
            for record in list(self._records.values()):
                for loaded in (*record.ready.values(), *record.draining):
                    counts[loaded.name, loaded.version] += loaded.requests
        return dict(+counts)

    def stop(self) -> None:
        """Refuse new requests and loads. Requests and loads that have begun run to completion."""
        with self._lock:
            self._stopped = True
            self._routes.clear()

    def close(self, timeout: float | None = 30) -> None:
        """Stop, and unload every model.

        If that takes more than `timeout` seconds, raises TimeoutError, which names the models that
        are still busy. Each of those is finalised when its work ends.
        """
        self.stop()
        if self._load_queue.is_inherited:
            return  # the parent process finalises the models
        self._load_queue.refuse_in_operation("close")
        with self._lock:
            names = list(self._records)
        unloads = {self.unload(name): name for name in names}
        late = concurrent.futures.wait(unloads, timeout).not_done
        self._load_queue.shutdown(wait=not late)
        if not late:
            with self._lock:
                finalisers = set(self._finalisers) - {threading.current_thread()}
            for thread in finalisers:
                thread.join(timeout)
        else:
            running = [
                f"{name!r} version {version} has {count} in flight"
                for (name, version), count in self.inflight().items()
            ]
            with self._lock:
                for record in filter(None, (self._records.get(unloads[f]) for f in late)):
                    if record.operations or not any(loaded.requests for loaded in record.draining):
                        running.append(f"{record.name!r} is still loading or being finalised")
            raise TimeoutError(f"not drained after {timeout} s: {'; '.join(running)}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _lock(self) -> AbstractContextManager[bool]:
        return self._load_queue.lock

    def _states_of(self, record: ModelRecord) -> dict[int, VersionState]:
        """Return the states of the versions that have not ended. Requires: the lock."""
        return record.current_states()

    def _route(self, name: str, version: Version) -> LoadedVersion:
        """Return the version that serves a request. It may be retired at any moment."""
        number = None if version is None else version_number(version)
        try:
            return self._routes[name][number]
        except KeyError:
            pass
        with self._lock:
            if self._stopped:
                raise ModelUnavailable(f"cannot serve {name!r}: the server is stopping")
            if loaded := self._routes.get(name, {}).get(number):
                return loaded
            if (record := self._records.get(name)) and not record.is_blank():
                raise record.error_for(number)
        raise self._unknown(name)

    def _unknown(self, name: str) -> Exception:
        return ModelNotFound(f"there is no model named {name!r}")

    def _load(self, attempt: LoadAttempt) -> Future[None]:
        if self._stopped:
            raise ModelUnavailable(f"cannot load {attempt.name!r}: the server is stopping")
        return self._load_queue.submit(attempt.name, partial(self._run_load, attempt))

    def _run_load(self, attempt: LoadAttempt, record: ModelRecord) -> list[LoadedVersion]:
        if self._stopped:
            record.loading = ()
            raise ModelUnavailable(f"cannot load {record.name!r}: the server is stopping")
        serving = {version: loaded.fingerprint for version, loaded in record.ready.items()}
        new: dict[int, LoadedVersion] = {}
        threshold = None  # until a version begins to load
        try:
            if not attempt.begun:
                attempt.begun = True
                attempt.choose(serving.keys())
                self._show_loading(record, attempt)
                self._load_queue.postpone_for(record, attempt.needs())
            wanted = attempt.prepare()
            self._show_loading(record, attempt)
            steps = plan(wanted, serving, explicit=attempt.explicit)
            for version in steps.load:
                threshold = self._collector.threshold(is_large=attempt.is_large(version))
                new[version] = LoadedVersion(
                    record.name, version, wanted[version], attempt.load(version), self._drained
                )
                if attempt.leaves_cycles(version):
                    self._collector.loaded(new[version], threshold)
            attempt.before_swap([record.ready[version] for version in steps.retire])
        except Postponed:
            raise
        except BaseException as error:  # a model's code may even call sys.exit
            for loaded in new.values():
                _close(loaded)
                self._collector.closed(loaded)
            attempt.failed()
            if threshold is not None:
                self._collector.collect_failed_load(error, threshold)
            raise self._note_failure(record, attempt, error) from error
        with self._lock:
            record.loading, record.failure = (), ""
            idle = self._swap(record, new, steps.retire, "replaced by a later load")
        log.info("model %r serves versions %s", record.name, sorted(wanted))
        attempt.succeeded()
        for loaded in idle:
            self._finalise(loaded)
        return []

    def _show_loading(self, record: ModelRecord, attempt: LoadAttempt) -> None:
        with self._lock:
            record.loading = tuple(attempt.versions)
            for version, reason in attempt.rejected.items():
                record.end(version, reason)

    def _note_failure(
        self, record: ModelRecord, attempt: LoadAttempt, error: BaseException
    ) -> Error:
        reason = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
        absent = isinstance(error, ModelNotFound) and attempt.absent
        with self._lock:
            record.loading = ()
            record.failure = "" if absent else reason
            for version, why in (
                dict.fromkeys(attempt.versions, reason) | attempt.rejected
            ).items():
                record.end(version, why)
        if absent:
            return ModelNotFound(reason)
        trace = "" if isinstance(error, Error) else indented_traceback(error)
        log.error("model %r failed to load: %s%s", record.name, reason, trace)
        return ModelUnavailable(f"model {record.name!r} failed to load: {reason}")

    def _run_unload(self, record: ModelRecord) -> list[LoadedVersion]:
        with self._lock:
            record.failure = ""
            idle = self._swap(record, {}, tuple(record.ready), "unloaded")
        for loaded in idle:
            self._finalise(loaded)
        with self._lock:
            return list(record.draining)

    def _swap(
        self,
        record: ModelRecord,
        new: dict[int, LoadedVersion],
        retire: tuple[int, ...],
        reason: str,
    ) -> list[LoadedVersion]:
        """Return the retired versions that are idle, for the caller to finalise.

        Requires: the lock.
        """
        retired = [record.ready.pop(version) for version in retire]
        record.ready.update(new)
        record.draining.update(dict.fromkeys(retired, reason))
        if record.ready and not self._stopped:
            latest = None, record.ready[max(record.ready)]
            self._routes[record.name] = dict([latest, *record.ready.items()])
        else:
            self._routes.pop(record.name, None)
        return [loaded for loaded in retired if loaded.retire()]

    def _drained(self, loaded: LoadedVersion) -> None:
        # Finalise on a new thread. On this thread it would delay the last request's reply, and on a
        # load thread it could queue behind slow loads.
        def finalise() -> None:
            if loaded.claim():
                self._finalise(loaded)

        thread = threading.Thread(target=finalise, name="servecore-finalise", daemon=False)
        try:
            with self._lock:
                thread.start()
                self._finalisers.add(thread)
        except RuntimeError:  # the interpreter is exiting
            finalise()

    def _finalise(self, loaded: LoadedVersion) -> None:
        _close(loaded)
        if self._collector.closed(loaded):
            self._collector.collect(after_last=self._stopped)  # once for a whole shutdown
        with self._lock:
            record = self._records[loaded.name]
            reason = record.draining.pop(loaded)
            record.end(loaded.version, reason)
        loaded.finalised.set_result(None)


def _close(loaded: LoadedVersion) -> None:
    try:
        if close := getattr(loaded.model, "close", None):
            close()
    except BaseException:
        log.exception("version %d of model %r failed to close", loaded.version, loaded.name)
    loaded.model = None

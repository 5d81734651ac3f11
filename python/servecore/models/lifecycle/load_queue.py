"""Runs each model's operations in order, and different models' in parallel, on a pool of threads.

An operation is a load or an unload. The lock guards only the records: no operation, and no
future's callback, runs under it.
"""

import concurrent.futures
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from functools import partial

from servecore.errors import InvalidConfig, ModelUnavailable
from servecore.models import forks
from servecore.models.lifecycle.collector import error_chain
from servecore.models.lifecycle.record import ModelRecord, Operation


class Postponed(Exception):
    """Raised by an operation to give up its thread, and run again once these futures are done."""

    def __init__(self, futures: list[Future[None]]) -> None:
        self.futures = futures


class _OperationFuture(Future[None]):
    """Calls `before_wait` before it blocks, which raises if the wait would deadlock."""

    def __init__(self, before_wait: Callable[[Future[None]], None]) -> None:
        super().__init__()
        self._before_wait = before_wait

    def result(self, timeout: float | None = None) -> None:
        self._before_wait(self)
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._before_wait(self)
        return super().exception(timeout)


class _Running(threading.local):
    record: ModelRecord | None = None  # the model whose operation or callbacks this thread runs


class LoadQueue:
    """Owns the models' records. A model's first operation adds one, and a blank one is removed."""

    def __init__(self, threads: int) -> None:
        self.lock = threading.RLock()
        self.records: dict[str, ModelRecord] = {}
        self._threads = threads
        self._pool = concurrent.futures.ThreadPoolExecutor(threads, "servecore-load")
        self._pid = os.getpid()
        self._running = _Running()
        forks.repair_in_child(self, LoadQueue._after_fork)

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the queue's creator, and so has no load threads."""
        return os.getpid() != self._pid

    def submit(self, name: str, operation: Operation) -> Future[None]:
        if self.is_inherited:
            raise ModelUnavailable("load threads do not survive a fork; start them in each worker")
        future = _OperationFuture(partial(self._refuse_deadlock, name))
        with self.lock:
            record = self.records.setdefault(name, ModelRecord(name))
            record.operations.append((operation, future))
            was_busy, record.busy = record.busy, True
        if not was_busy:
            self._resume(record)
        return future

    def postpone_for(self, record: ModelRecord, names: Collection[str]) -> None:
        """Raise Postponed if any of these models has an operation to finish."""
        with self.lock:
            paths: list[tuple[str, ...]] = [(record.name, name) for name in names]
            seen = set()
            while paths:
                path = paths.pop()
                if path[-1] == record.name:
                    raise InvalidConfig(f"the models form a cycle: {' -> '.join(map(repr, path))}")
                if path[-1] not in seen and (other := self.records.get(path[-1])):
                    seen.add(path[-1])
                    paths += [(*path, name) for name in other.waiting_for]
            known = filter(None, map(self.records.get, names))
            if busy := [other for other in known if other.operations]:
                record.waiting_for = tuple(other.name for other in busy)
                raise Postponed([other.operations[-1][1] for other in busy])

    def refuse_in_operation(self, action: str) -> None:
        """Raise if the calling thread is running an operation, or a callback of its future."""
        if self._running.record:
            raise RuntimeError(
                f"cannot {action} in a loader, hook or done-callback: it would wait for the load "
                "thread that is running this code. Use add_done_callback, or another thread"
            )

    def shutdown(self, *, wait: bool) -> None:
        """After this, an operation runs on the thread that submits it."""
        self._pool.shutdown(wait=wait)

    def _after_fork(self) -> None:
        self.lock = threading.RLock()  # a thread of the parent may have held it

    def _refuse_deadlock(self, name: str, future: Future[None]) -> None:
        """Raise if only the calling thread could run the future's operation."""
        if (running := self._running.record) is None or future.done():
            return
        with self.lock:
            record = self.records.get(name)
            queued = record and any(future is waiting for _, waiting in record.operations)
        if queued and (record is running or self._threads == 1):
            self.refuse_in_operation(f"wait for an operation on model {name!r}")

    def _resume(self, record: ModelRecord) -> None:
        record.waiting_for = ()
        if not self._schedule(record):
            self._run_operations(record)

    def _schedule(self, record: ModelRecord) -> bool:
        try:
            self._pool.submit(self._run_operations, record)
        except RuntimeError:  # the pool was shut down, by `shutdown` or at interpreter exit
            return False
        return True

    def _run_operations(self, record: ModelRecord) -> None:
        """Run the model's next operation, and requeue the rest, so that other models get a turn."""
        while True:
            outer, self._running.record = self._running.record, record
            try:
                self._run_first(record)
            except Postponed as postponed:
                return _after_all(deque(postponed.futures), partial(self._resume, record))
            finally:
                self._running.record = outer
            with self.lock:
                record.busy = bool(record.operations)
                if not record.busy:
                    if record.is_blank():
                        del self.records[record.name]
                    return
            if self._schedule(record):
                return

    def _run_first(self, record: ModelRecord) -> None:
        operation, future = record.operations[0]
        finish: Callable[[], None] | None = None
        if future.running() or future.set_running_or_notify_cancel():
            try:
                draining = deque(loaded.finalised for loaded in operation(record))
                finish = partial(_after_all, draining, partial(future.set_result, None))
            except Postponed:
                raise
            except BaseException as error:
                _forget_locals(error)
                finish = partial(future.set_exception, error)
        with self.lock:
            record.operations.popleft()
        if finish:
            finish()


def _forget_locals(error: BaseException) -> None:
    """Clear the traceback's variables, which would keep a half-loaded model in memory."""
    for each in error_chain(error):
        traceback.clear_frames(each.__traceback__)


def _after_all(futures: deque[Future[None]], then: Callable[[], None]) -> None:
    while futures:
        if not (future := futures.popleft()).done():
            future.add_done_callback(lambda _: _after_all(futures, then))
            return
    then()

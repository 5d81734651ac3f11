"""Notices an instance that has been running one batch for too long."""

import logging
import threading
import weakref
from time import perf_counter

from servecore.batching.batch import Batch
from servecore.batching.queue import BatchQueue
from servecore.models.runtime.instances import Instance

log = logging.getLogger("servecore")


class Watchdog:
    """Logs where an instance is, when a batch passes `limit` seconds and as its time doubles."""

    def __init__(
        self, name: str, queue: BatchQueue, instances: list[Instance], limit: float
    ) -> None:
        self._name, self._queue, self._instances, self._limit = name, queue, instances, limit
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="servecore-watchdog", daemon=True)
        self._thread.start()

    def reason(self) -> str:
        """Say why the version is not ready, or return "" if it is."""
        return next(map(self._describe, self._overdue()), "")

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _overdue(self) -> list[Batch]:
        earliest = perf_counter() - self._limit
        return [
            batch for batch in self._queue.running.copy().values() if batch.started_at < earliest
        ]

    def _describe(self, batch: Batch) -> str:
        return (
            f"instance {self._instances[batch.slot].name!r} has been running one batch for over "
            f"{self._limit:g} s"
        )

    def _watch(self) -> None:
        next_log: weakref.WeakKeyDictionary[Batch, float] = weakref.WeakKeyDictionary()
        while not self._stopped.wait(min(max(self._limit / 4, 0.01), 1)):
            for batch in self._overdue():
                if (elapsed := perf_counter() - batch.started_at) >= next_log.get(batch, 0):
                    next_log[batch] = 2 * elapsed
                    stack = self._instances[batch.slot].stack(batch.thread)
                    log.error("%s: %s. It is at:\n%s", self._name, self._describe(batch), stack)

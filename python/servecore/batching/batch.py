"""A batch that has left the queue. If it fails, it is halved until the caller at fault is alone."""

import threading
from collections.abc import Iterator
from time import perf_counter

from servecore.batching.job import Item, Job, Parts


class Batch:
    def __init__(self, items: list[Item], slot: int) -> None:
        self.slot = slot
        self.thread, self.started_at = threading.get_ident(), perf_counter()
        self.is_over = False
        self.items: dict[Job, list[Item]] = {}
        for item in items:
            self.items.setdefault(item.job, []).append(item)
        self._to_try = [list(self.items)]

    def attempts(self) -> Iterator[Parts]:
        """Yield what to run. After each, call `succeeded` or `failed`."""
        while self._to_try:
            if jobs := [job for job in self._to_try.pop() if not job.has_left]:
                self.started_at = perf_counter()
                yield {job: [item.work for item in self.items[job]] for job in jobs}

    def succeeded(self, parts: Parts) -> None:
        for job in parts:
            for item in self.items[job]:
                job.unfinished.pop(item, None)

    def failed(self, parts: Parts, error: BaseException) -> None:
        jobs = list(parts)
        if len(jobs) == 1:
            jobs[0].error = error
        else:
            self._to_try += jobs[len(jobs) // 2 :], jobs[: len(jobs) // 2]

    def abort(self, error: BaseException) -> None:
        """Fail every job that has unfinished items here."""
        for job, items in self.items.items():
            if job.error is None and items[0] in job.unfinished:
                job.error = error

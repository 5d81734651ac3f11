"""The queue: jobs go in, and each free slot runs the next batch of their items.

A batch is run by the caller of its first item, if that caller is a thread that can stay to the end.
So the work sees that thread's state, and Ctrl-C reaches it. Any other batch is run by a worker.

Nobody is handed a batch. Whoever changes the queue only wakes the next batch's runner, which takes
the batch itself, and notes that it does so before it changes anything. `_leave` can therefore undo
whatever an interrupt cut short, and it is safe to repeat.
"""

import contextlib
import contextvars
import math
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import Any

from servecore.batching.batch import Batch
from servecore.batching.job import Job, Parts
from servecore.batching.waiters import TaskWaiter, ThreadWaiter, Waiter, wake_all
from servecore.batching.waiting import Policy, WaitingItems
from servecore.errors import DeadlineExceeded, QueueFull


class BatchQueue:
    """`run(slot, parts)` does a batch's work. Each of the `slots` runs one batch at a time.

    `name` is for errors. `report(count)` is told how many items wait, whenever that may change.
    """

    def __init__(
        self,
        name: str,
        policy: Policy,
        run: Callable[[int, Parts], Any],
        *,
        slots: int,
        report: Callable[[int], object] | None = None,
    ) -> None:
        self._name, self._policy, self._run, self._report = name, policy, run, report
        self._slots = list(range(slots))
        self._lock = threading.RLock()  # guards all below, and the jobs' states
        self._waiting = WaitingItems(policy)
        self.running: dict[int, Batch] = {}  # by slot
        self._undelivered: list[Batch] = []  # in order of their start, if the policy keeps that
        self._idle_worker: Waiter | None = None  # the one that is to take the workers' next batch
        self._threads: ThreadPoolExecutor | None = None

    @property
    def has_free_slot(self) -> bool:
        return len(self.running) < len(self._slots)

    def run(self, job: Job) -> None:
        """Block until the job is done, and raise its error if it has one."""
        job.waiter = waiter = ThreadWaiter()
        if job.terms.deadline == math.inf:
            job.runner = waiter
        try:
            try:
                self._enter(job)
                while self._look(job):
                    if waiter.batch:
                        self._execute(waiter.batch, Exception)
                    else:
                        waiter.sleep()
            finally:
                self._leave(job)
        except BaseException:  # again, in case an interrupt came while leaving
            with contextlib.suppress(RuntimeError):
                self._lock.release()  # on Python 3.14, an interrupt can make `with` keep a lock
            self._leave(job)
            raise
        if job.error is not None:
            raise job.error

    async def async_run(self, job: Job) -> None:
        """Like `run`, without blocking the event loop."""
        job.waiter = waiter = TaskWaiter()
        try:
            self._enter(job)
            while self._look(job):
                await waiter.sleep()
        finally:
            self._leave(job)
        if job.error is not None:
            raise job.error

    def close(self) -> None:
        if self._threads:
            self._threads.shutdown(wait=False)  # the caller may be one of them

    def after_fork(self) -> bool:
        """Drop the parent's jobs and the slots that they use. Return whether any slot is left."""
        self._lock = threading.RLock()
        self._slots = [slot for slot in self._slots if slot not in self.running]
        self._waiting, self.running, self._undelivered = WaitingItems(self._policy), {}, []
        self._idle_worker = self._threads = None
        return bool(self._slots)

    def _enter(self, job: Job) -> None:
        terms = job.terms
        with self._lock:
            if terms.max_waiting is not None:
                waiting = self._waiting.count_at(terms.priority)
                if waiting and waiting + len(job.unfinished) > terms.max_waiting:
                    raise QueueFull(
                        f"the queue of {self._name} is full: {waiting} are waiting, and the limit "
                        f"is {terms.max_waiting}. Try again later."
                    )
            job.on_enter()
            self._waiting.add(job, list(job.unfinished))
            if job.runner:  # its first look wakes whoever is next
                return
            worker, due_at = self._idle_worker, terms.arrived_at + self._policy.max_wait
            if worker is None or (
                worker.wakes_at and (due_at < worker.wakes_at or not self._waiting.must_all_wait())
            ):
                self._wake_next()
            elif self._report:
                self._report(len(self._waiting.items))

    def _look(self, job: Job) -> bool:
        """Do what is due for a caller. Return whether it is to run a batch or sleep, or is done."""
        waiter = job.waiter
        with self._lock:
            if waiter.batch:
                self._finish(waiter)
            now = perf_counter()
            if job.is_done or self._has_timed_out(job, now):
                return False
            waiter.wakes_at = min(job.terms.deadline, job.expires_at)
            if job.runner:
                self._take(waiter, waiter, now)
                self._wake_next()
            return not job.is_done

    def _leave(self, job: Job) -> None:
        with self._lock:
            job.has_left = True
            if job.waiter.batch:
                self._finish(job.waiter)
            if job.unfinished:
                self._waiting.remove(job)
            if job.unfinished or job.runner:
                self._wake_next()
            job.unfinished.clear()  # the items refer to the job
            if not job.batches:
                job.on_exit()

    def _has_timed_out(self, job: Job, now: float) -> bool:
        """Apply the job's time limits. Requires: the lock, as do the next four methods."""
        if now < job.terms.deadline:
            if now < job.expires_at:
                return False
            is_waiting = job.unfinished and not job.batches
            if is_waiting and job.terms.delays_on_expiry:
                self._waiting.remove(job)
                job.rank = job.rank[0], True, *job.rank[2:]
                self._waiting.add(job, list(job.unfinished))
                self._wake_next()
            if not is_waiting or job.terms.delays_on_expiry:
                job.expires_at = math.inf
                return False
        job.error = DeadlineExceeded(f"the request's timeout expired before {self._name} answered")
        self._waiting.remove(job)
        job.is_done = True
        return True

    def _take(self, waiter: Waiter, runner: Waiter | None, now: float) -> bool:
        """Give `waiter` the next batch, or make it wake when that is due. Return if it did either.

        It does neither unless that batch's runner is `runner`. None stands for the workers.
        """
        while self.has_free_slot:
            items, due_at = self._waiting.next_batch(now)
            if not items or items[0].job.runner is not runner:
                break
            if due_at > now:
                waiter.wakes_at = min(waiter.wakes_at, due_at)
                return True
            batch = Batch(items, next(slot for slot in self._slots if slot not in self.running))
            # A caller may be too busy to notice that its time is up.
            if late := [
                job for job in batch.items if now >= min(job.terms.deadline, job.expires_at)
            ]:
                wake_all([job.waiter for job in late if self._has_timed_out(job, now)])
                continue
            waiter.batch = batch
            for item in items:
                item.batch = batch
                item.job.batches.add(batch)
            self._waiting.take(items)
            if self._policy.preserves_order:
                self._undelivered.append(batch)
            self.running[batch.slot] = batch
            return True
        return False

    def _finish(self, waiter: Waiter) -> None:
        """Free the waiter's slot, queue again what it did not get to, and deliver the rest."""
        batch = waiter.batch
        assert batch is not None
        for job, items in batch.items.items():
            job.batches.discard(batch)
            if job.has_left:
                if not job.batches:
                    job.on_exit()
            elif job.error is not None:
                self._waiting.remove(job)
            elif job.unfinished:
                self._waiting.add(
                    job, [i for i in items if i.batch is batch and i in job.unfinished]
                )
        if self.running.get(batch.slot) is batch:
            del self.running[batch.slot]
        batch.is_over = True
        if not self._policy.preserves_order:
            self._deliver(batch)
        while self._undelivered and self._undelivered[0].is_over:
            self._deliver(self._undelivered[0])
            del self._undelivered[0]
        waiter.batch = None

    def _deliver(self, batch: Batch) -> None:
        done = [job for job in batch.items if job.error is not None or not job.unfinished]
        for job in done:
            job.is_done = True
        wake_all([job.waiter for job in done])
        batch.items = {}  # they refer to the batch

    def _wake_next(self) -> None:
        """Make sure that the next batch's runner looks at the queue by the time that it is due."""
        if self._report:
            self._report(len(self._waiting.items))
        if not self._waiting.items or not self.has_free_slot:
            return
        items, due_at = self._waiting.next_batch(perf_counter())
        if not items:
            return
        if (runner := items[0].job.runner or self._idle_worker) is None:
            self._idle_worker = self._start_worker()
        elif due_at < runner.wakes_at:
            runner.wake()
            runner.wakes_at = 0

    def _execute(self, batch: Batch, caught: type[BaseException]) -> None:
        for parts in batch.attempts():
            try:
                self._run(batch.slot, parts)
            except caught as error:
                batch.failed(parts, error)
            else:
                batch.succeeded(parts)

    def _look_as_worker(self, worker: Waiter) -> bool:
        """Return whether the worker is to run a batch or sleep, or has nothing more to do."""
        with self._lock:
            if worker.batch:
                self._finish(worker)
            has_work = False
            if self._idle_worker in (None, worker):
                self._idle_worker, worker.wakes_at = worker, math.inf
                has_work = self._take(worker, None, perf_counter())
                if worker.batch or not has_work:
                    self._idle_worker = None
            self._wake_next()
            return has_work

    def _start_worker(self) -> Waiter:
        self._threads = self._threads or ThreadPoolExecutor(len(self._slots), "servecore-infer")
        worker = ThreadWaiter()
        try:
            self._threads.submit(self._work, worker)
        except RuntimeError:  # an executor refuses once the main thread has ended
            threading.Thread(target=self._work, args=(worker,)).start()
        return worker

    def _work(self, worker: ThreadWaiter) -> None:
        while self._look_as_worker(worker):
            if worker.batch:
                self._execute(worker.batch, BaseException)
            else:
                worker.sleep()


class TaskBatchQueue(BatchQueue):
    """A queue whose `run` is async. It belongs to one event loop, and its workers are tasks."""

    def __init__(
        self, name: str, policy: Policy, run: Callable[[int, Parts], Any], *, slots: int
    ) -> None:
        super().__init__(name, policy, run, slots=slots)
        self._tasks: set[object] = set()  # an event loop does not keep its tasks alive

    def _start_worker(self) -> Waiter:
        def end(task: object) -> None:
            self._tasks.discard(task)
            if worker.batch:  # the task was cancelled
                self._finish(worker)
            if self._idle_worker is worker:
                self._idle_worker = None
            self._wake_next()

        worker = TaskWaiter()
        # It serves many callers, so it gets the context variables of none.
        task = worker.loop.create_task(self._async_work(worker), context=contextvars.Context())
        task.add_done_callback(end)
        self._tasks.add(task)
        return worker

    async def _async_work(self, worker: TaskWaiter) -> None:
        while self._look_as_worker(worker):
            if not (batch := worker.batch):
                await worker.sleep()
                continue
            for parts in batch.attempts():
                try:
                    await self._run(batch.slot, parts)
                except Exception as error:
                    batch.failed(parts, error)
                except BaseException as error:
                    batch.abort(error)
                    raise
                else:
                    batch.succeeded(parts)

"""`memoize_rows(batch=)`: sends a call's missed rows through a queue that all callers share.

A call is cut into pieces, which go through single flight and the queue one after another. So a
large call takes turns with other callers, and none of them waits for more of it than one piece.

Whoever runs a batch also puts its rows in each caller's output and in the cache. That is done
before the next batch starts, since the function may reuse the memory that it returned. Callers
with different CUDA streams share a batch, but each one's output is made on its own streams.
"""

import contextlib
import contextvars
import os
import time
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from functools import partial
from typing import Any

from servecore import _core
from servecore._core import Key
from servecore.batching.job import Item, Job, Parts, Terms
from servecore.batching.queue import BatchQueue, TaskBatchQueue
from servecore.batching.settings import Batching
from servecore.batching.waiting import Policy
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.call_spec import is_async
from servecore.cache.memoize.changes import IsCurrent, watch_digest
from servecore.cache.memoize.rows.arguments import Args, Kwargs, RowArguments
from servecore.cache.memoize.rows.missing import MissingRows, SplitOutput
from servecore.cache.singleflight.flight import Flight, running_loop
from servecore.cache.singleflight.rules import single_flight
from servecore.cache.singleflight.steps import Step, Steps, run_async, run_blocking
from servecore.extras import require
from servecore.values.cuda_streams import Streams

# A list for each batch that the current code is inside. It holds the batcher until that batch ends.
_enclosing: contextvars.ContextVar[tuple[list["RowBatcher"], ...]] = contextvars.ContextVar(
    "servecore_batches", default=()
)


class RowBatcher:
    def __init__(
        self,
        site: CallSite,
        function: Callable[..., Any],
        arguments: RowArguments,
        settings: Batching,
        ttl: float | None,
    ) -> None:
        self.site, self.arguments, self.settings, self.ttl = site, arguments, settings, ttl
        self._function, self._is_async = function, is_async(function)
        self._callees: list[RowBatcher] = []  # the batched functions that it has called
        self._by_process: dict[int, BatchQueue] = {}
        self._by_loop: weakref.WeakKeyDictionary[Any, BatchQueue] = weakref.WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return RowBatcher, (self.site, self._function, self.arguments, self.settings, self.ttl)

    def would_deadlock(self) -> bool:
        """Whether this call comes from a batch that this function's own batches may wait for."""
        if not (callers := [batcher for batch in _enclosing.get() for batcher in batch]):
            return False
        for caller in callers:  # first, so that one of two who call each other sees the cycle
            if self not in caller._callees:
                caller._callees.append(self)
        reached = [self]
        for batcher in reached:
            reached += [callee for callee in batcher._callees if callee not in reached]
        return any(caller in reached for caller in callers)

    def obtain(
        self, batch: _core.RowBatch, args: Args, kwargs: Kwargs, same_dependencies: IsCurrent | None
    ) -> Steps[None]:
        """Fill in the batch's missing rows, unless the call changes meanwhile."""
        settings, rows = self.settings, {key: rows[0] for key, rows in batch.missing.items()}
        lengths = dict.fromkeys(rows, 0.0)
        if settings.length:
            measured = self.arguments.lengths(args, kwargs, list(rows.values()), settings.length)
            lengths = dict(zip(rows, map(float, measured), strict=True))
        # The longest go first, so that a job that will run out of memory does so at once.
        keys, pieces = sorted(rows, key=lambda key: -lengths[key]), []
        size = settings.max_size * (settings.concurrency if self._is_async else 1)
        for start in range(0, len(keys), size):
            taken = sorted(keys[start : start + size], key=rows.__getitem__)
            call = self.arguments.select(args, kwargs, [rows[key] for key in taken])
            is_current = watch_digest(partial(self.arguments.digest, *call), same_dependencies)
            piece_rows = {key: (row, lengths[key]) for row, key in enumerate(taken)}
            pieces.append(_Piece(self, batch, is_current, call, piece_rows, is_first=not start))
        with self._progress(len(keys)) as advance:
            for piece in pieces:
                piece.arrived_at = time.perf_counter()
                yield from single_flight(piece, self._is_async)
                if piece.has_given_up:
                    return
                advance(len(piece.rows))

    def run_alone(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the function in its turn, and store nothing. The result may be awaitable."""
        job = _LoneCall(partial(self._function, *args, **kwargs), self.settings.max_size)

        def steps() -> Steps[Any]:
            yield self.submit(job)
            return job.output

        return (run_async if self._is_async else run_blocking)(steps())

    def submit(self, job: Job) -> Step:
        """Return the step that waits until the job is done."""
        queues: Any = self._by_loop if self._is_async else self._by_process
        if (owner := running_loop() if self._is_async else os.getpid()) is None:
            raise RuntimeError("an async function with batch= needs asyncio's event loop")
        queue = queues.get(owner) or queues.setdefault(owner, self._new_queue())
        return Step(queue.run, queue.async_run, job)

    def _new_queue(self) -> BatchQueue:
        settings, drive = self.settings, run_async if self._is_async else run_blocking
        return (TaskBatchQueue if self._is_async else BatchQueue)(
            self.site.spec.name,
            Policy(
                max_size=settings.max_size,
                max_wait=settings.max_wait,
                by_length=settings.length is not None,
            ),
            lambda _, parts: drive(self._run(parts)),
            slots=settings.concurrency,
        )

    def _run(self, parts: Parts) -> Steps[None]:
        enclosing, marker = tuple(filter(None, _enclosing.get())), [self]
        try:
            _enclosing.set((*enclosing, marker))
            for job in parts:
                job.streams.synchronize()
            if isinstance(job := next(iter(parts)), _LoneCall):
                job.output = yield job.call
                job.streams.synchronize()
            else:
                yield from self._run_rows(parts)
        finally:
            marker.clear()
            _enclosing.set(enclosing)

    def _run_rows(self, parts: Parts) -> Steps[None]:
        wanted = [(job, job.streams.run(job.piece.to_compute, keys)) for job, keys in parts.items()]
        if not (wanted := [(job, keys) for job, keys in wanted if keys]):
            return
        calls = [job.piece.select(keys) for job, keys in wanted]
        args, kwargs = calls[0] if len(calls) == 1 else self.arguments.join(calls)
        index, started_ns = self.arguments.index(args, kwargs), time.monotonic_ns()
        output = yield partial(self._function, *args, **kwargs)
        elapsed_ns, first_piece = time.monotonic_ns() - started_ns, wanted[0][0].piece
        count = sum(len(keys) for _, keys in wanted)
        split, first = SplitOutput(output, count, elapsed_ns, index, first_piece.padded_length), 0
        # The first caller's other arguments stood for everyone's. If they changed, the rest retry.
        if len(wanted) > 1 and first_piece.group() != wanted[0][0].group:
            del wanted[1:]
        for job, keys in wanted:
            try:
                job.streams.synchronize()
                job.streams.run(job.piece.accept, job.flight, keys, split, first)
            except Exception as error:
                job.error = error
            first += len(keys)

    @contextlib.contextmanager
    def _progress(self, rows: int) -> Iterator[Callable[[int], object]]:
        if not self.settings.progress or rows <= self.settings.max_size:
            yield lambda count: None
            return
        tqdm = require("tqdm.auto", extra="progress").tqdm
        with tqdm(total=rows, desc=self.site.spec.name.rpartition(".")[2], unit="row") as bar:
            yield bar.update


class _Piece(MissingRows):
    """Some of a call's missed rows, copied into a `call` of their own.

    `rows` has each key's row in that call, and its length. Only a call's first piece is refused by
    a full queue, so that a call does not fail half way.
    """

    def __init__(
        self,
        batcher: RowBatcher,
        batch: _core.RowBatch,
        is_current: IsCurrent,
        call: tuple[Args, Kwargs],
        rows: dict[Key, tuple[int, float]],
        *,
        is_first: bool,
    ) -> None:
        super().__init__(batcher.site, batch, batcher.ttl, is_current)
        self._batcher, self._call, self.rows = batcher, call, rows
        self._max_waiting = batcher.settings.max_queue if is_first else None
        self.arrived_at = 0.0
        self.padded_length = batch.padded_length

    @property
    def missing(self) -> Collection[Key]:
        missing = super().missing
        return [key for key in self.rows if key in missing]

    def select(self, keys: list[Key]) -> tuple[Args, Kwargs]:
        """Sort the keys by row, and return a call of those rows, which the function may change."""
        keys.sort(key=self.rows.__getitem__)
        return self._batcher.arguments.copy(*self._call, [self.rows[key][0] for key in keys])

    def group(self) -> Hashable:
        return self._batcher.arguments.group(*self._call)

    def compute(self, flight: Flight, keys: list[Key]) -> Steps[None]:
        terms = Terms(arrived_at=self.arrived_at, max_waiting=self._max_waiting)
        job, self._max_waiting = _RowsJob(self.group(), terms, self, flight), None
        job.add(Item(job, key, length=self.rows[key][1]) for key in keys)
        yield self._batcher.submit(job)


class _RowsJob(Job):
    def __init__(self, group: Hashable, terms: Terms, piece: _Piece, flight: Flight) -> None:
        super().__init__(group, terms)
        self.piece, self.flight, self.streams = piece, flight, Streams()


class _LoneCall(Job):
    output: Any

    def __init__(self, call: Callable[[], Any], size: int) -> None:
        super().__init__(object(), Terms(arrived_at=time.perf_counter()))
        self.call, self.streams = call, Streams()
        self.add([Item(self, None, size)])

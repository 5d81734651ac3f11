"""A request that the cache could not answer: single flight, then the model, then the statistics."""

from time import perf_counter_ns

from servecore._core import add_counts
from servecore.cache import Cache, Key
from servecore.cache.singleflight.compute import (
    async_compute_once,
    compute_once,
    set_cost,
    store_unless_closed,
)
from servecore.errors import InferenceError, ModelUnavailable
from servecore.models.backends.base import Tensors
from servecore.models.backends.device_tensors import private_copy
from servecore.models.backends.streams import Streams
from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.runtime import request_stats as stat
from servecore.models.runtime.instances import waits
from servecore.models.runtime.request import Inputs, Options, Outputs
from servecore.models.runtime.resolved_members import ResolvedMembers
from servecore.models.runtime.servable import Servable


class QueueFull(ModelUnavailable):
    """Too many requests are waiting for the model."""


class PendingRequest:
    """A new one holds no version, so it may be dropped. It must hold them all while it runs."""

    def __init__(
        self,
        loaded: LoadedVersion,
        inputs: Inputs,
        options: Options,
        fresh: bool,
        members: ResolvedMembers | None,
        started_at: int,
        destination: tuple[Cache, Key] | None = None,
    ) -> None:
        """`destination` is where the answer is to be stored, if it may be cached."""
        self.loaded, self.inputs, self.options, self.fresh = loaded, inputs, options, fresh
        self._members, self._destination = members, destination
        self._versions = [loaded, *members.versions] if members else [loaded]
        self._started_at, self._computed_at = started_at, 0
        self._lookup_ns = perf_counter_ns() - started_at if destination else 0

    def try_acquire(self, *, is_held: bool = False) -> bool:
        """Hold the version and any ensemble members. Return False if one of them is retired.

        `is_held` says that the caller holds the version already, so it may be a retired one.
        """
        if is_held:
            self.loaded.acquire_again()
        for count in range(is_held, len(self._versions)):
            if not self._versions[count].try_acquire():
                for loaded in self._versions[:count]:
                    loaded.release()
                return False
        return True

    def release(self) -> None:
        for loaded in self._versions:
            loaded.release()

    def copy_inputs(self) -> None:
        """Keep the inputs as they were hashed, for a caller that runs while the model does."""
        if self._destination:
            self.inputs = {name: private_copy(value) for name, value in self.inputs.items()}

    def run(self) -> Outputs:
        try:
            if self._destination is None or self.fresh:
                return self._finish(self._store(self._compute()))
            return self._finish(compute_once(*self._destination, self._compute, None))
        except BaseException as error:
            self._count_failure(error)
            raise

    async def async_run(self, queue_limit: int | None = None) -> Outputs:
        """Raises QueueFull if `queue_limit` requests to this version are waiting or running."""
        model: Servable = self.loaded.model
        model.queued.add(1)
        try:
            if queue_limit is not None and model.queued.value > queue_limit:
                raise QueueFull(
                    f"model {model.name!r} has {queue_limit} requests waiting; try again later"
                )
            if self._destination is None or self.fresh:
                return self._finish(self._store(await self._async_compute()))
            return self._finish(
                await async_compute_once(*self._destination, self._async_compute, None)
            )
        except BaseException as error:
            self._count_failure(error)
            raise
        finally:
            model.queued.add(-1)

    def _compute(self) -> Tensors:
        model: Servable = self.loaded.model
        began_at, earlier_waits_ns = perf_counter_ns(), waits.total_ns
        tensors, rows = model.run(self.inputs, *self.options, self._members, self.fresh)
        self._computed_at = perf_counter_ns()
        if self._destination:
            waited_ns = waits.total_ns - earlier_waits_ns
            set_cost(self._destination[1], self._computed_at - began_at - waited_ns)
        queue_ns = began_at - self._started_at - self._lookup_ns
        add_counts(model.counters, stat.EXECUTIONS, 1, stat.ROWS, rows, stat.QUEUE_NS, queue_ns)
        add_counts(model.counters, stat.COMPUTE_NS, self._computed_at - began_at)
        return tensors

    async def _async_compute(self) -> Tensors:
        import asyncio  # not at the top, where it would slow down `import servecore`

        # The model keeps running if this task is cancelled, so the job holds the versions too.
        job = self.loaded.model.submit(Streams().run, self._compute)
        for loaded in self._versions:
            loaded.acquire_again()
        job.add_done_callback(lambda _: self.release())
        tensors: Tensors = await asyncio.wrap_future(job)
        return tensors

    def _store(self, tensors: Tensors) -> Tensors:
        if self._destination:
            store_unless_closed(*self._destination, tensors, None)
        return tensors

    def _finish(self, tensors: Tensors) -> Outputs:
        """Count the request. It is a hit if it shared another's execution or came from a tier."""
        now, counters = perf_counter_ns(), self.loaded.model.counters
        outputs = Outputs(tensors)
        outputs.version, outputs.cached = self.loaded.version, not self._computed_at
        outputs.lookup_ns = self._lookup_ns
        stored = self._destination and self._computed_at
        outputs.insert_ns = now - self._computed_at if stored else 0
        counters[stat.LAST_AT] = self._started_at
        if outputs.cached:
            add_counts(counters, stat.HITS, 1, stat.HIT_NS, now - self._started_at)
            return outputs
        add_counts(counters, stat.COMPUTED, 1, stat.COMPUTED_NS, now - self._started_at)
        if stored and not self.fresh:
            miss_ns = outputs.lookup_ns + outputs.insert_ns
            add_counts(counters, stat.MISSES, 1, stat.MISS_NS, miss_ns)
        return outputs

    def _count_failure(self, error: BaseException) -> None:
        reasons: dict[type, int] = {QueueFull: stat.REJECTED, InferenceError: stat.BACKEND}
        otherwise = stat.OTHER if isinstance(error, Exception) else stat.CANCELED
        counters, elapsed = self.loaded.model.counters, perf_counter_ns() - self._started_at
        add_counts(counters, reasons.get(type(error), otherwise), 1, stat.FAILURE_NS, elapsed)

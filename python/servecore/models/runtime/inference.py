"""A request's way through the cache to a version."""

from collections.abc import Iterable, Mapping
from time import perf_counter_ns
from typing import Any

from servecore.cache import Cache, Key
from servecore.cache.cache import get_local
from servecore.cache.singleflight.compute import (
    async_compute_once,
    compute_once,
    store_unless_closed,
)
from servecore.errors import InferenceError, InvalidRequest, ModelUnavailable
from servecore.models.backends.base import Tensors
from servecore.models.backends.streams import Streams
from servecore.models.lifecycle.loaded_version import Handle, LoadedVersion
from servecore.models.runtime import request_stats
from servecore.models.runtime.request_stats import HIT_NS, HITS, LAST_AT
from servecore.models.runtime.resolved_members import ResolvedMembers
from servecore.models.runtime.served import Served

Inputs = Mapping[str, Any]
Names = Iterable[str] | None
Parameters = Mapping[str, str | int | float | bool] | None
Options = tuple[tuple[str, ...], dict[str, Any]]  # the outputs and parameters, in a normal form

NO_OPTIONS: Options = ((), {})
_CONTEXT = "\0"  # the name under which a key holds what is not an input


class QueueFull(ModelUnavailable):
    """Too many requests are waiting for the model."""


class Outputs(dict[str, Any]):
    """A model's outputs by name, and how they were got."""

    __slots__ = ("cached", "insert_ns", "lookup_ns", "version")

    version: int
    cached: bool  # the model did not run for this request
    lookup_ns: int  # hashing and looking up; zero without a cache
    insert_ns: int


def options_from(outputs: Names, parameters: Parameters) -> Options:
    if isinstance(outputs, str) or not isinstance(outputs, Iterable | None):
        raise InvalidRequest(f"outputs must be a list of names, not {outputs!r}")
    names = list(outputs if outputs is not None else ())
    if not all(isinstance(name, str) for name in names):
        raise InvalidRequest(f"outputs must be a list of names, not {names!r}")
    if not isinstance(parameters, Mapping | None):
        raise InvalidRequest(f"parameters must be a dict, not {type(parameters).__name__}")
    for name, value in (parameters or {}).items():
        if type(name) is not str or type(value) not in (str, int, float, bool):
            raise InvalidRequest(
                f"parameter {name!r} must have a str for a name, and be a str, int, float or bool; "
                f"it is {type(value).__name__}"
            )
    if not names and not parameters:
        return NO_OPTIONS
    return tuple(dict.fromkeys(map(str, names))), dict(sorted((parameters or {}).items()))


def look_up(
    slot: LoadedVersion,
    inputs: Inputs,
    options: Options,
    fresh: bool = False,
    cast: ResolvedMembers | None = None,
) -> "Outputs | PendingRequest":
    """Needs no hold on the slot. A hit is not checked, since it was valid when it missed."""
    start = perf_counter_ns()
    if (model := slot.model) is None:
        return PendingRequest(slot, inputs, options, fresh, cast, start)
    context = model.identity if options is NO_OPTIONS else (model.identity, *options)
    if model.has_members:
        cast = cast or model.resolve_members()
        context = context, cast.identity
    if (cache := model.cache) is None:
        return PendingRequest(slot, inputs, options, fresh, cast, start)
    try:
        key = cache.key({**inputs, _CONTEXT: context}, model=slot.name, version=slot.version)
    except (TypeError, ValueError):  # checking the request will say what is wrong, if anything is
        return PendingRequest(slot, inputs, options, fresh, cast, start)
    # A reload marks the old instance superseded and then invalidates. So if it is not marked, this
    # key is older than that invalidation and will store nothing after it.
    if slot.retired or model.superseded or _CONTEXT in inputs or (cast and not cast.is_current()):
        return PendingRequest(slot, inputs, options, fresh, cast, start)
    if fresh or (found := get_local(cache, key)) is None:
        return PendingRequest(slot, inputs, options, fresh, cast, start, (cache, key))
    outputs = Outputs(found)
    outputs.version, outputs.cached, outputs.insert_ns = slot.version, True, 0
    outputs.lookup_ns = elapsed = perf_counter_ns() - start
    counts = model.tally
    counts[HITS] += 1
    counts[HIT_NS] += elapsed
    counts[LAST_AT] = start
    return outputs


class PendingRequest:
    """A request that needs the model. Its slots must be held while it runs."""

    def __init__(
        self,
        slot: LoadedVersion,
        inputs: Inputs,
        options: Options,
        fresh: bool,
        cast: ResolvedMembers | None,
        started_at: int,
        destination: tuple[Cache, Key] | None = None,
    ) -> None:
        self.slot, self._cast, self._destination = slot, cast, destination
        self._inputs, self._options, self._fresh = inputs, options, fresh
        self._slots = [slot, *cast.slots] if cast else [slot]
        self._started_at, self._computed_at = started_at, 0
        self._lookup_ns = perf_counter_ns() - started_at if destination else 0

    def enter(self, *, is_held: bool = False) -> bool:
        """Hold the version and any members, unless one is retired. `is_held` is of the first."""
        if is_held:
            self.slot.enter_again()
        for entered in range(is_held, len(self._slots)):
            if not self._slots[entered].enter():
                for slot in self._slots[:entered]:
                    slot.leave()
                return False
        return True

    def leave(self) -> None:
        for slot in self._slots:
            slot.leave()

    def look_again(self, slot: LoadedVersion) -> "Outputs | PendingRequest":
        return look_up(slot, self._inputs, self._options, self._fresh)

    def run(self) -> Outputs:
        try:
            if self._destination is None or self._fresh:
                return self._outputs(self._store(self._compute()))
            return self._outputs(compute_once(*self._destination, self._compute, None))
        except BaseException as error:
            self._count_failure(error)
            raise

    async def async_run(self, queue_limit: int | None = None) -> Outputs:
        """Raises QueueFull if so many of this version's requests are waiting or running already."""
        model = self.slot.model
        model.queued += 1
        try:
            if queue_limit is not None and model.queued > queue_limit:
                raise QueueFull(
                    f"model {self.slot.name!r} has {queue_limit} requests waiting; try again later"
                )
            if self._destination is None or self._fresh:
                return self._outputs(self._store(await self._async_compute()))
            return self._outputs(
                await async_compute_once(*self._destination, self._async_compute, None)
            )
        except BaseException as error:
            self._count_failure(error)
            raise
        finally:
            model.queued -= 1

    def _compute(self) -> Tensors:
        model: Served = self.slot.model
        began_at = perf_counter_ns()
        made, rows = model.run(self._inputs, *self._options, self._cast, self._fresh)
        self._computed_at = perf_counter_ns()
        model.tally[request_stats.EXECUTIONS] += 1
        model.tally[request_stats.ROWS] += rows
        model.tally[request_stats.QUEUE_NS] += began_at - self._started_at - self._lookup_ns
        model.tally[request_stats.COMPUTE_NS] += self._computed_at - began_at
        return made

    async def _async_compute(self) -> Tensors:
        import asyncio  # slow to import, and loaded already wherever this runs

        # If we are cancelled the model runs on, so the job has holds of its own.
        job = self.slot.model.submit(Streams().run, self._compute)
        for slot in self._slots:
            slot.enter_again()
        job.add_done_callback(lambda _: self.leave())
        made: Tensors = await asyncio.wrap_future(job)
        return made

    def _store(self, made: Tensors) -> Tensors:
        if self._destination:
            store_unless_closed(*self._destination, made, None)
        return made

    def _outputs(self, made: Tensors) -> Outputs:
        now, counts = perf_counter_ns(), self.slot.model.tally
        outputs = Outputs(made)
        outputs.version, outputs.cached = self.slot.version, not self._computed_at
        outputs.lookup_ns = self._lookup_ns
        stored = self._destination and self._computed_at
        outputs.insert_ns = now - self._computed_at if stored else 0
        counts[LAST_AT] = self._started_at
        if outputs.cached:
            counts[HITS] += 1
            counts[HIT_NS] += now - self._started_at
            return outputs
        counts[request_stats.OTHER_SUCCESSES] += 1
        counts[request_stats.OTHER_NS] += now - self._started_at
        if stored and not self._fresh:
            counts[request_stats.MISSES] += 1
            counts[request_stats.MISS_NS] += outputs.lookup_ns + outputs.insert_ns
        return outputs

    def _count_failure(self, error: BaseException) -> None:
        reasons: dict[type, int] = {
            QueueFull: request_stats.REJECTED,
            InferenceError: request_stats.BACKEND,
        }
        otherwise = request_stats.OTHER if isinstance(error, Exception) else request_stats.CANCELED
        counts, elapsed = self.slot.model.tally, perf_counter_ns() - self._started_at
        counts[reasons.get(type(error), otherwise)] += 1
        counts[request_stats.FAILURE_NS] += elapsed


class ModelHandle(Handle):
    """Holds one version of a repository's model, so that several requests get the same weights.

    For an ensemble, that is the ensemble's version: each request takes the members being served.
    """

    __slots__ = ()

    def infer(
        self,
        inputs: Inputs,
        *,
        outputs: Names = None,
        parameters: Parameters = None,
        fresh: bool = False,
    ) -> Outputs:
        found = self._begin(inputs, options_from(outputs, parameters), fresh)
        if isinstance(found, Outputs):
            return found
        try:
            return found.run()
        finally:
            found.leave()

    async def ainfer(
        self,
        inputs: Inputs,
        *,
        outputs: Names = None,
        parameters: Parameters = None,
        fresh: bool = False,
    ) -> Outputs:
        found = self._begin(inputs, options_from(outputs, parameters), fresh)
        if isinstance(found, Outputs):
            return found
        try:
            return await found.async_run()
        finally:
            found.leave()

    def _begin(self, inputs: Inputs, options: Options, fresh: bool) -> Outputs | PendingRequest:
        """A miss has holds of its own, in case this handle is released while it runs."""
        while True:
            found = look_up(self._slot(), inputs, options, fresh)
            if isinstance(found, Outputs) or found.enter(is_held=True):
                return found

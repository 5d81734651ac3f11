"""A request's way through the cache to a version."""

from collections.abc import Iterable, Mapping
from time import perf_counter_ns
from typing import Any

from servecore.cache import Cache, Key
from servecore.cache.once import async_compute_once, compute_once
from servecore.errors import InvalidRequest
from servecore.models.backends.base import Tensors
from servecore.models.slot import Handle, Slot
from servecore.models.streams import Streams

Inputs = Mapping[str, Any]
Names = Iterable[str] | None
Parameters = Mapping[str, str | int | float | bool] | None
Options = tuple[tuple[str, ...], dict[str, Any]]  # the outputs and parameters, in a normal form

NO_OPTIONS: Options = ((), {})
_CONTEXT = "\0"  # the name under which a key holds what is not an input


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


def look_up(slot: Slot, inputs: Inputs, options: Options) -> "Outputs | Miss":
    """Needs no hold on the slot. A hit is not checked, since it was valid when it missed."""
    model = slot.model
    if model is None or (cache := model.cache) is None:
        return Miss(slot, inputs, options, None, 0)
    start = perf_counter_ns()
    context = model.identity if options is NO_OPTIONS else (model.identity, *options)
    try:
        key = cache.key({**inputs, _CONTEXT: context}, model=slot.name, version=slot.version)
    except (TypeError, ValueError):  # checking the request will say what is wrong, if anything is
        return Miss(slot, inputs, options, None, 0)
    # A reload takes the old instance off the cache and then invalidates. So if it is still on, this
    # key is older than that invalidation and will store nothing after it.
    if slot.retired or model.cache is None or _CONTEXT in inputs:
        return Miss(slot, inputs, options, None, 0)
    found = cache._get_local(key)
    if found is None:
        return Miss(slot, inputs, options, (cache, key), perf_counter_ns() - start)
    outputs = Outputs(found)
    outputs.version, outputs.cached, outputs.insert_ns = slot.version, True, 0
    outputs.lookup_ns = perf_counter_ns() - start
    return outputs


class Miss:
    """A request that needs the model. Its caller must hold the slot while it runs."""

    def __init__(
        self,
        slot: Slot,
        inputs: Inputs,
        options: Options,
        destination: tuple[Cache, Key] | None,
        lookup_ns: int,
    ) -> None:
        self._slot, self._destination, self._lookup_ns = slot, destination, lookup_ns
        self._inputs, self._options = inputs, options
        self._computed_at = 0

    def run(self) -> Outputs:
        if self._destination is None:
            return self._outputs(self._compute())
        return self._outputs(compute_once(*self._destination, self._compute, None))

    async def async_run(self) -> Outputs:
        if self._destination is None:
            return self._outputs(await self._async_compute())
        return self._outputs(
            await async_compute_once(*self._destination, self._async_compute, None)
        )

    def _compute(self) -> Tensors:
        made: Tensors = self._slot.model.run(self._inputs, *self._options)
        self._computed_at = perf_counter_ns()
        return made

    async def _async_compute(self) -> Tensors:
        import asyncio  # slow to import, and loaded already wherever this runs

        # If we are cancelled the model runs on, so the job has a hold of its own.
        job = self._slot.model.submit(Streams().run, self._compute)
        self._slot.enter_again()
        job.add_done_callback(lambda _: self._slot.leave())
        made: Tensors = await asyncio.wrap_future(job)
        return made

    def _outputs(self, made: Tensors) -> Outputs:
        outputs = Outputs(made)
        outputs.version, outputs.cached = self._slot.version, not self._computed_at
        outputs.lookup_ns = self._lookup_ns
        stored = self._destination and self._computed_at
        outputs.insert_ns = perf_counter_ns() - self._computed_at if stored else 0
        return outputs


class ModelHandle(Handle):
    """Holds one version of a repository's model, so that several requests get the same weights."""

    __slots__ = ()

    def infer(
        self, inputs: Inputs, *, outputs: Names = None, parameters: Parameters = None
    ) -> Outputs:
        with self._another() as held:
            found = look_up(held._slot(), inputs, options_from(outputs, parameters))
            return found if isinstance(found, Outputs) else found.run()

    async def ainfer(
        self, inputs: Inputs, *, outputs: Names = None, parameters: Parameters = None
    ) -> Outputs:
        with self._another() as held:
            found = look_up(held._slot(), inputs, options_from(outputs, parameters))
            return found if isinstance(found, Outputs) else await found.async_run()

    def _another(self) -> Handle:
        """A hold for one request, in case this handle is released while it runs."""
        slot = self._slot()
        slot.enter_again()
        return Handle(slot)

"""A request to a model with `servecore.cache_rows`, of which only the missed rows run."""

from collections.abc import Callable
from time import perf_counter_ns

from servecore._core import Key, RowBatch
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.rows.columns import take
from servecore.cache.memoize.rows.missing import MissingRows, SplitOutput
from servecore.cache.singleflight.flight import Flight
from servecore.cache.singleflight.rules import single_flight
from servecore.cache.singleflight.steps import Step, Steps, run_async, run_blocking
from servecore.errors import InferenceError
from servecore.models.backends.base import Tensors
from servecore.models.config.parameters import CACHE_ROWS
from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.runtime.execution import Execution
from servecore.models.runtime.pending_request import PendingRequest
from servecore.models.runtime.request import Inputs, Options
from servecore.models.runtime.resolved_members import ResolvedMembers


class PendingRows(PendingRequest):
    def __init__(
        self,
        loaded: LoadedVersion,
        inputs: Inputs,
        options: Options,
        members: ResolvedMembers | None,
        started_at: int,
        batch: RowBatch,
        uses_disk: bool,
    ) -> None:
        super().__init__(loaded, inputs, options, False, members, started_at)
        self._batch, self._uses_disk = batch, uses_disk
        self._lookup_ns = perf_counter_ns() - started_at

    def _answer(self) -> Tensors:
        return run_blocking(self._steps(in_task=False))

    async def _async_answer(self) -> Tensors:
        return await run_async(self._steps(in_task=True))

    def _steps(self, *, in_task: bool) -> Steps[Tensors]:
        missing = _ModelRows(self.loaded.model.row_site, self._batch, self._compute_rows)
        if self._uses_disk:
            yield from missing.fetch_from_disk()
        yield from single_flight(missing, in_task, (), self._urgency())
        tensors: Tensors = self._batch.output()
        return tensors

    def _compute_rows(self, missing: MissingRows, flight: Flight, keys: list[Key]) -> Steps[None]:
        def accept(execution: Execution) -> None:
            try:
                output = SplitOutput(execution.outputs, len(keys), execution.cost_ns)
                self.calls |= execution.calls
                if self._key_has_calls():
                    missing.accept(flight, keys, output)
                else:
                    self._batch.fill(keys, output.rows, 0)
            except ValueError as error:
                raise InferenceError(
                    f"model {self.loaded.name!r} cannot have {CACHE_ROWS}: the shape or type of a "
                    f"row's outputs depends on its batch ({str(error).partition('. ')[0]})"
                ) from None

        inputs, _ = self.loaded.model.signature.check_inputs(self.inputs)
        rows = missing.positions(keys)
        execution = self._execution({name: take(x, rows) for name, x in inputs.items()}, len(rows))
        execution.is_answered, execution.store = lambda: not missing.to_compute(keys), accept
        yield Step(self._execute, self._async_execute, execution)
        if execution.outputs is not None:
            accept(execution)


class _ModelRows(MissingRows):
    def __init__(
        self,
        site: CallSite,
        batch: RowBatch,
        compute: Callable[[MissingRows, Flight, list[Key]], Steps[None]],
    ) -> None:
        super().__init__(site, batch, None, None)
        self._compute = compute

    def compute(self, flight: Flight, keys: list[Key]) -> Steps[None]:
        return self._compute(self, flight, keys)

"""The calls that one batch makes. Each is an ordinary request, which may be a hit or be batched."""

import contextlib
from collections.abc import Iterator
from time import perf_counter

from servecore.cache.singleflight.steps import Step, Steps, run_async, run_blocking
from servecore.errors import InferenceError
from servecore.models.backends.calls import Call
from servecore.models.calls.callees import Callees
from servecore.models.lifecycle.states import version_number
from servecore.models.runtime.lookup import look_up
from servecore.models.runtime.request import NO_SCHEDULE, Outputs, Schedule, options_from
from servecore.models.runtime.resolved_members import FAILED_CALL, Callee, Calls
from servecore.models.runtime.servable import Servable
from servecore.values.cuda_streams import Streams


class BatchCalls:
    def __init__(self, callees: Callees, model: Servable, fresh: bool) -> None:
        self._callees, self._model, self._fresh = callees, model, fresh
        self._made: set[Callee | str] = set()
        self._unanswered: set[object] = set()

    def made(self) -> Calls:
        """Return what the batch's answers depend on, at any depth."""
        if self._unanswered:  # a call failed, or the model did not wait for it
            return frozenset([FAILED_CALL])
        return frozenset(self._made)

    def run(self, call: Call) -> Outputs:
        return run_blocking(self._steps(call, may_change=True))

    async def async_run(self, call: Call) -> Outputs:
        return await Streams().async_run(run_async, self._steps(call, may_change=False))

    def _steps(self, call: Call, *, may_change: bool) -> Steps[Outputs]:
        self._unanswered.add(token := object())
        version, outputs, schedule = version_number(call.version), None, NO_SCHEDULE
        if call.timeout_us:
            schedule = Schedule(began_at=perf_counter(), timeout_us=call.timeout_us)
        while outputs is None:  # again, if a version is retired before the request holds it
            callee, members = self._callees.find(call.model, version)
            if (model := (loaded := callee.versions[0]).model) is None:
                continue
            with _waiting(self._model, callee):
                self._callees.learn(self._model, callee)
                members = self._callees.add_to(members, model)
                options = options_from(model.signature.unless_all(call.outputs), call.parameters)
                found = look_up(loaded, call.inputs, options, self._fresh, members)
                if isinstance(found, Outputs):
                    outputs = found
                    continue
                try:
                    if found.try_acquire():
                        if may_change:
                            found.copy_inputs()
                        found.schedule = schedule
                        outputs = yield Step(found.run, found.async_run)
                        self._made.update(found.calls)
                finally:
                    found.release()
        self._made.update([callee], members.callees)
        self._unanswered.discard(token)
        return outputs


@contextlib.contextmanager
def _waiting(caller: Servable, callee: Callee) -> Iterator[None]:
    """Note that `caller` waits for `callee`, and raise if that closes a cycle.

    The waits are those of versions, not of requests, since two requests could each hold the
    instance that the other needs. There is no lock: a wait is noted before the others are read, so
    at least one call of a cycle sees it.
    """
    token = object()
    try:
        caller.waits_for[token] = callee
        if path := _path_to(caller, callee):
            cycle = " -> ".join(map(repr, (caller.name, *path)))
            raise InferenceError(f"the calls between models form a cycle: {cycle}")
        yield
    finally:
        caller.waits_for.pop(token, None)


def _path_to(goal: Servable, first: Callee) -> tuple[str, ...]:
    """Return the names along a chain of waits from `first` to `goal`, if there is one."""
    seen = set[Servable]()
    pending: list[tuple[Callee, tuple[str, ...]]] = [(first, ())]
    while pending:
        callee, before = pending.pop()
        for index, loaded in enumerate(callee.versions):  # an ensemble waits for its members
            path = (*before, callee.name, loaded.name) if index else (*before, callee.name)
            if (model := loaded.model) is goal:
                return path
            if model is not None and model not in seen:
                seen.add(model)
                pending += [(other, path) for other in model.waits_for.copy().values()]
    return ()

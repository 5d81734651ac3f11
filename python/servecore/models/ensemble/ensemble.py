"""One version of an ensemble: other models' versions, run in dependency order."""

from collections.abc import Mapping, Sequence
from typing import Any

from servecore.errors import Error, InvalidConfig, ModelNotFound, ModelUnavailable
from servecore.models.backends.base import Tensors
from servecore.models.config.types import Config
from servecore.models.ensemble.steps import check_members, needed_for, steps_of
from servecore.models.runtime.dispatcher import Route
from servecore.models.runtime.lookup import look_up
from servecore.models.runtime.request import Outputs, options_from
from servecore.models.runtime.resolved_members import ResolvedMembers
from servecore.models.runtime.servable import Servable, VersionContext

_THREADS = 16  # for async requests; the members' instances limit how many really run at once


class Ensemble(Servable):
    def __init__(self, context: VersionContext, config: Config, route: Route) -> None:
        super().__init__(context, config, threads=_THREADS)
        self.steps, self._route = steps_of(config), route
        members = [loaded.model for loaded, _ in self.resolve_members().steps]
        if None in members:
            raise ModelUnavailable("a member was unloaded during the load")
        check_members(self.signature, self.steps, [member.signature for member in members])

    def resolve_members(self, enclosing: tuple[str, ...] = ()) -> ResolvedMembers:
        """Return the members' versions that are being served now."""
        enclosing = (*enclosing, self.name)
        steps = []
        for step in self.steps:
            if step.model in enclosing:
                cycle = " -> ".join(map(repr, (*enclosing, step.model)))
                raise InvalidConfig(f"the ensembles form a cycle: {cycle}")
            try:
                loaded = self._route(step.model, step.version)
            except (ModelNotFound, ModelUnavailable) as error:
                raise ModelUnavailable(f"ensemble {self.name!r} lacks a member: {error}") from None
            member = loaded.model
            nested = member.resolve_members(enclosing) if isinstance(member, Ensemble) else None
            steps.append((loaded, nested))
        return ResolvedMembers(steps)

    def run(
        self,
        inputs: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
        members: ResolvedMembers | None = None,
        fresh: bool = False,
    ) -> tuple[Tensors, int]:
        """Requires: the caller holds every version in `members`."""
        assert members is not None
        tensors, batch = self.signature.check_inputs(inputs)
        wanted = self.signature.check_wanted(outputs)
        needed = needed_for(wanted, self.steps)
        for step, (loaded, nested) in zip(self.steps, members.steps, strict=True):
            names = tuple(name for name, tensor in step.outputs.items() if tensor in needed)
            if not names:
                continue
            step_inputs = {name: tensors[t] for name, t in step.inputs.items() if t in tensors}
            # A direct request for all the outputs usually names none. Name none here too, so that
            # both requests have the same cache key.
            wants_all = set(names) == loaded.model.signature.outputs.keys()
            options = options_from(None if wants_all else names, parameters)
            try:
                found = look_up(loaded, step_inputs, options, fresh, nested)
                step_outputs = found if isinstance(found, Outputs) else found.run()
            except Error as error:
                raise type(error)(f"in step {step.model!r} of {self.name!r}: {error}") from error
            tensors.update({step.outputs[name]: step_outputs[name] for name in names})
        return self.signature.check_outputs(tensors, wanted, batch), batch or 1

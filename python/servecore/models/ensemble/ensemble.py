"""One version of an ensemble: other models' versions, run in dependency order."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from servecore.cache import Cache
from servecore.errors import Error, InvalidConfig, ModelNotFound, ModelUnavailable
from servecore.models.agents.chain import AgentChain
from servecore.models.backends.base import Tensors
from servecore.models.config.types import Config
from servecore.models.ensemble.steps import check_members, needed_for, steps_of
from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.runtime.inference import Outputs, look_up, options_from
from servecore.models.runtime.resolved_members import ResolvedMembers
from servecore.models.runtime.served import Served
from servecore.models.runtime.signature import Signature

Route = Callable[[str, int | None], LoadedVersion]

_THREADS = 16  # for `ainfer`; the members' instances limit what really runs at once


class Ensemble(Served):
    def __init__(
        self,
        version: int,
        identity: bytes,
        config: Config,
        cache: Cache | None,
        chain: AgentChain,
        route: Route,
    ) -> None:
        self.name, self.steps, self._route = config["name"], steps_of(config), route
        members = [slot.model for slot, _ in self.resolve_members().steps]
        if None in members:
            raise ModelUnavailable("a member was unloaded during the load")
        check_members(Signature(config), self.steps, [member.signature for member in members])
        super().__init__(version, identity, config, cache, chain, threads=_THREADS)

    def resolve_members(self, above: tuple[str, ...] = ()) -> ResolvedMembers:
        """Return the members' versions that are being served now."""
        above = (*above, self.name)
        steps = []
        for step in self.steps:
            if step.model in above:
                cycle = " -> ".join(map(repr, (*above, step.model)))
                raise InvalidConfig(f"the ensembles form a cycle: {cycle}")
            try:
                slot = self._route(step.model, step.version)
            except (ModelNotFound, ModelUnavailable) as error:
                raise ModelUnavailable(f"ensemble {self.name!r} lacks a member: {error}") from None
            member = slot.model
            steps.append(
                (slot, member.resolve_members(above) if isinstance(member, Ensemble) else None)
            )
        return ResolvedMembers(steps)

    def run(
        self,
        given: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
        cast: ResolvedMembers | None = None,
        fresh: bool = False,
    ) -> tuple[Tensors, int]:
        """Requires: the caller holds every slot of the cast."""
        assert cast is not None
        tensors, batch = self.signature.check_inputs(given)
        wanted = self.signature.check_wanted(outputs)
        needed = needed_for(wanted, self.steps)
        for step, (slot, inner) in zip(self.steps, cast.steps, strict=True):
            names = tuple(name for name, tensor in step.outputs.items() if tensor in needed)
            if not names:
                continue
            inputs = {name: tensors[t] for name, t in step.inputs.items() if t in tensors}
            # As a direct request would ask, so that the two share the member's answers.
            is_all = set(names) == slot.model.signature.outputs.keys()
            options = options_from(None if is_all else names, parameters)
            try:
                found = look_up(slot, inputs, options, fresh, inner)
                made = found if isinstance(found, Outputs) else found.run()
            except Error as error:
                raise type(error)(f"in step {step.model!r} of {self.name!r}: {error}") from error
            tensors.update({step.outputs[name]: made[name] for name in names})
        return self.signature.check_outputs(tensors, wanted, batch), batch or 1

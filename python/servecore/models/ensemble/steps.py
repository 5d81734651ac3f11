"""An ensemble's steps: their order, and whether their tensors join up."""

import dataclasses
import graphlib
from collections.abc import Collection, Sequence

from servecore.errors import InvalidConfig
from servecore.models.config.types import Config
from servecore.models.runtime.signature import Signature, TensorSpec

_Form = tuple[str, list[int]]  # a data type, and a shape with any batch axis


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    model: str
    version: int | None
    inputs: dict[str, str]  # from the member's names to the ensemble's
    outputs: dict[str, str]


def steps_of(config: Config) -> list[Step]:
    """Return the steps in an order in which they can run."""
    signature = Signature(config)
    steps = [_step(entry) for entry in config.get("ensemble_scheduling", {}).get("step", [])]
    if not (steps and signature.inputs and signature.outputs):
        raise InvalidConfig("an ensemble needs an input, an output and an ensemble_scheduling step")
    makers: dict[str, int] = {}
    for index, step in enumerate(steps):
        for tensor in step.outputs.values():
            if tensor in makers or tensor in signature.inputs:
                raise InvalidConfig(f"tensor {tensor!r} has two sources; one is {step.model!r}")
            makers[tensor] = index
    for name in signature.outputs.keys() - makers.keys():
        raise InvalidConfig(f"no step makes the output {name!r}")
    order = graphlib.TopologicalSorter[int]()
    for index, step in enumerate(steps):
        for tensor in set(step.inputs.values()) - makers.keys() - signature.inputs.keys():
            raise InvalidConfig(
                f"step {step.model!r} reads tensor {tensor!r}, which is no input of the ensemble "
                "and no output of a step"
            )
        order.add(index, *(makers[name] for name in step.inputs.values() if name in makers))
    try:
        return [steps[index] for index in order.static_order()]
    except graphlib.CycleError as error:
        cycle = " -> ".join(repr(steps[index].model) for index in error.args[1])
        raise InvalidConfig(f"the steps form a cycle: {cycle}") from None


def check_members(own: Signature, steps: Sequence[Step], members: Sequence[Signature]) -> None:
    """Raise unless each step's maps fit what its member declares."""
    sources = {name: _form(own, spec, inside=True) for name, spec in own.inputs.items()}
    for step, member in zip(steps, members, strict=True):
        where = f"step {step.model!r}"
        if 0 < member.max_batch_size < own.max_batch_size:
            raise InvalidConfig(
                f"{where} takes batches of up to {member.max_batch_size}, but the ensemble's "
                f"max_batch_size is {own.max_batch_size}"
            )
        _check_names(where, "input", step.inputs, member.inputs)
        _check_names(where, "output", step.outputs, member.outputs)
        for name, spec in member.inputs.items():
            if name not in step.inputs and not spec.optional:
                raise InvalidConfig(f"{where} maps no tensor to its model's input {name!r}")
            if source := sources.get(step.inputs.get(name, "")):
                _check_fit(step.inputs[name], source, where, _form(member, spec))
        for name in step.outputs.keys() & member.outputs.keys():
            sources[step.outputs[name]] = _form(member, member.outputs[name])
    for name in own.outputs.keys() & sources.keys():
        _check_fit(name, sources[name], "the ensemble", _form(own, own.outputs[name], inside=True))


def needed_for(outputs: Collection[str], steps: Sequence[Step]) -> set[str]:
    """Return the tensors that these outputs depend on, themselves included."""
    needed = set(outputs)
    for step in reversed(steps):
        if not needed.isdisjoint(step.outputs.values()):
            needed.update(step.inputs.values())
    return needed


def _step(entry: Config) -> Step:
    if not entry.get("model_name") or entry.get("model_namespace"):
        raise InvalidConfig("each step of an ensemble needs a model_name, and no model_namespace")
    version = int(entry.get("model_version", 0))
    return Step(
        model=entry["model_name"],
        version=version if version > 0 else None,
        inputs=entry.get("input_map", {}),
        outputs=entry.get("output_map", {}),
    )


def _check_names(where: str, kind: str, used: Collection[str], declared: Collection[str]) -> None:
    for name in used:
        if declared and name not in declared:
            raise InvalidConfig(f"{where} maps the {kind} {name!r}, but it has {list(declared)}")


def _form(owner: Signature, spec: TensorSpec, *, inside: bool = False) -> _Form:
    batch = [-1] if owner.max_batch_size else []
    return spec.data_type, [*batch, *(spec.inside if inside else spec.outside)]


def _check_fit(tensor: str, source: _Form, reader: str, target: _Form) -> None:
    (made_type, made), (wanted_type, wanted) = source, target
    fits = len(made) == len(wanted) and all(
        left == right or -1 in (left, right) for left, right in zip(made, wanted, strict=True)
    )
    if not fits or made_type != wanted_type:
        raise InvalidConfig(
            f"tensor {tensor!r} is {made_type} {made}, but {reader} expects {wanted_type} {wanted}"
        )

"""Reads an ONNX graph's inputs and outputs, and checks and completes a config from them."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from servecore.errors import InvalidConfig
from servecore.models.config.types import Config

_DATA_TYPES = {
    "bool": "TYPE_BOOL",
    **{f"uint{bits}": f"TYPE_UINT{bits}" for bits in (8, 16, 32, 64)},
    **{f"int{bits}": f"TYPE_INT{bits}" for bits in (8, 16, 32, 64)},
    "float16": "TYPE_FP16",
    "float": "TYPE_FP32",
    "double": "TYPE_FP64",
    "bfloat16": "TYPE_BF16",
    "string": "TYPE_STRING",
}


@dataclasses.dataclass(frozen=True, slots=True)
class GraphTensor:
    """One input or output of a graph."""

    onnx_type: str
    data_type: str | None  # None unless it is a tensor with a Triton data type
    shape: list[int] | None  # -1 for a variable dimension; None if the rank is unknown
    optional: bool


def read_graph_tensors(
    session: Any, scalars: set[str]
) -> tuple[dict[str, GraphTensor], dict[str, GraphTensor]]:
    """Return a session's inputs and outputs. Overridable initializers count as optional inputs."""
    inputs, outputs = session.get_inputs(), session.get_outputs()
    defaults = session.get_overridable_initializers()

    def describe(node: Any, *, optional: bool = False) -> GraphTensor:
        match = re.fullmatch(r"(optional\()?tensor\((\w+)\)+", node.type)
        shape = [size if isinstance(size, int) and size >= 0 else -1 for size in node.shape]
        return GraphTensor(
            node.type,
            _DATA_TYPES.get(match[2]) if match else None,
            shape if shape or node.name in scalars else None,
            optional or node.type.startswith("optional"),
        )

    return (
        {node.name: describe(node) for node in inputs}
        | {node.name: describe(node, optional=True) for node in defaults},
        {node.name: describe(node) for node in outputs},
    )


def reconcile(config: Config, side: str, tensors: Mapping[str, GraphTensor]) -> None:
    """Check the config's inputs or outputs against the graph, and fill in what it leaves out.

    `side` is "input" or "output". A config cannot express an unknown rank. So if the config lacks
    that side, and one of the graph's tensors there has an unknown rank, the side is not filled in.
    """
    batch = config.get("max_batch_size", 0)
    required = [name for name, tensor in tensors.items() if side == "input" and not tensor.optional]
    for name in required:
        _check_type(side, name, tensors[name])
    if not config.get(side):
        names = required if side == "input" else [n for n in tensors if tensors[n].data_type]
        if side == "output" and not names:
            raise InvalidConfig(f"none of the graph's outputs is a tensor: {', '.join(tensors)}")
        if not names or any(tensors[name].shape is None for name in names):
            config.pop(side, None)
            return
        config[side] = [{"name": name} for name in names]
    for entry in config[side]:
        name = entry.get("name", "")
        if name not in tensors:
            raise InvalidConfig(
                f"the config has {side} {name!r}, but the graph's {side}s are: {', '.join(tensors)}"
            )
        _check_type(side, name, tensors[name])
        _reconcile_entry(side, entry, tensors[name], batch)
    declared = {entry["name"] for entry in config[side]}
    for name in required:
        if name not in declared:
            raise InvalidConfig(f"the graph needs input {name!r}, which the config leaves out")


def _check_type(side: str, name: str, tensor: GraphTensor) -> None:
    if tensor.data_type is None:
        raise InvalidConfig(f"the graph's {side} {name!r} is an unsupported {tensor.onnx_type}")


def _reconcile_entry(side: str, entry: Config, tensor: GraphTensor, batch: int) -> None:
    what = f"{side} {entry['name']!r}"
    if entry.setdefault("data_type", tensor.data_type) != tensor.data_type:
        raise InvalidConfig(
            f"{what} is {entry['data_type']} in the config, but {tensor.data_type} in the graph"
        )
    if tensor.shape is None:
        return
    if batch and tensor.shape[:1] != [-1] and (batch, tensor.shape[:1]) != (1, [1]):
        raise InvalidConfig(
            f"max_batch_size is {batch}, but {what} has shape {tensor.shape} in the graph, with no "
            "variable first dimension. Set max_batch_size to 0"
        )
    shape = tensor.shape[1:] if batch else tensor.shape
    if "dims" not in entry and "reshape" not in entry:
        if shape:
            entry["dims"] = [str(size) for size in shape]
        elif batch:
            entry.update(dims=["1"], reshape={})  # Triton's form for one scalar per row
        return
    sizes = entry["reshape"].get("shape", []) if "reshape" in entry else entry["dims"]
    dims = [int(size) for size in sizes]
    # The config may have -1 where the graph has a fixed size only for an output. For an input, that
    # would admit requests that the graph cannot run.
    if len(dims) != len(shape) or any(
        size not in (-1, dim) and (side, dim) != ("output", -1)
        for dim, size in zip(dims, shape, strict=True)
    ):
        given = f"{[-1, *dims]} (with the batch dimension)" if batch else dims
        raise InvalidConfig(
            f"{what} has shape {given} in the config, but {tensor.shape} in the graph"
        )

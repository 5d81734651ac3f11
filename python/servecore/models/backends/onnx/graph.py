"""What an ONNX graph takes and gives, and how that completes or contradicts a config."""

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
class Port:
    """One input or output of a graph."""

    onnx_type: str
    data_type: str | None  # None for what is not a tensor that Triton has a name for
    shape: list[int] | None  # -1 where any size will do; None if the rank is unknown
    optional: bool


def read_ports(session: Any, scalars: set[str]) -> tuple[dict[str, Port], dict[str, Port]]:
    """Return a session's inputs and outputs. An initializer that can be fed is optional."""
    inputs, outputs = session.get_inputs(), session.get_outputs()
    defaults = session.get_overridable_initializers()

    def port(node: Any, *, optional: bool = False) -> Port:
        match = re.fullmatch(r"(optional\()?tensor\((\w+)\)+", node.type)
        shape = [size if isinstance(size, int) and size >= 0 else -1 for size in node.shape]
        return Port(
            node.type,
            _DATA_TYPES.get(match[2]) if match else None,
            shape if shape or node.name in scalars else None,
            optional or node.type.startswith("optional"),
        )

    return (
        {node.name: port(node) for node in inputs}
        | {node.name: port(node, optional=True) for node in defaults},
        {node.name: port(node) for node in outputs},
    )


def reconcile(config: Config, side: str, ports: Mapping[str, Port]) -> None:
    """Check the config's "input" or "output" against the graph, filling in what it leaves out.

    A config cannot express an unknown rank, so a missing side that has one stays missing.
    """
    batch = config.get("max_batch_size", 0)
    required = [name for name, port in ports.items() if side == "input" and not port.optional]
    for name in required:
        _check_type(side, name, ports[name])
    if not config.get(side):
        names = required if side == "input" else [n for n in ports if ports[n].data_type]
        if side == "output" and not names:
            raise InvalidConfig(f"none of the graph's outputs is a tensor: {', '.join(ports)}")
        if not names or any(ports[name].shape is None for name in names):
            config.pop(side, None)
            return
        config[side] = [{"name": name} for name in names]
    for entry in config[side]:
        name = entry.get("name", "")
        if name not in ports:
            raise InvalidConfig(
                f"the config has {side} {name!r}, but the graph's {side}s are: {', '.join(ports)}"
            )
        _check_type(side, name, ports[name])
        _reconcile_entry(side, entry, ports[name], batch)
    declared = {entry["name"] for entry in config[side]}
    for name in required:
        if name not in declared:
            raise InvalidConfig(f"the graph needs input {name!r}, which the config leaves out")


def _check_type(side: str, name: str, port: Port) -> None:
    if port.data_type is None:
        raise InvalidConfig(f"the graph's {side} {name!r} is an unsupported {port.onnx_type}")


def _reconcile_entry(side: str, entry: Config, port: Port, batch: int) -> None:
    what = f"{side} {entry['name']!r}"
    if entry.setdefault("data_type", port.data_type) != port.data_type:
        raise InvalidConfig(
            f"{what} is {entry['data_type']} in the config, but {port.data_type} in the graph"
        )
    if port.shape is None:
        return
    if batch and port.shape[:1] != [-1] and (batch, port.shape[:1]) != (1, [1]):
        raise InvalidConfig(
            f"max_batch_size is {batch}, but {what} has shape {port.shape} in the graph, with no "
            "variable first dimension. Set max_batch_size to 0"
        )
    shape = port.shape[1:] if batch else port.shape
    if "dims" not in entry and "reshape" not in entry:
        if shape:
            entry["dims"] = [str(size) for size in shape]
        elif batch:
            entry.update(dims=["1"], reshape={})  # Triton's form for one number a row
        return
    sizes = entry["reshape"].get("shape", []) if "reshape" in entry else entry["dims"]
    dims = [int(size) for size in sizes]
    # A config may promise less about an output than the graph does, but not accept more.
    if len(dims) != len(shape) or any(
        size not in (-1, dim) and (side, dim) != ("output", -1)
        for dim, size in zip(dims, shape, strict=True)
    ):
        given = f"{[-1, *dims]} (with the batch dimension)" if batch else dims
        raise InvalidConfig(
            f"{what} has shape {given} in the config, but {port.shape} in the graph"
        )

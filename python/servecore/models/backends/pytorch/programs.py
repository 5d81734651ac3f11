"""Loads an exported program or a TorchScript module as a function of named arguments."""

import contextlib
import dataclasses
import importlib
import re
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

from servecore.errors import InvalidConfig

# torch.export.load keeps its state in a global, and fails if two threads are inside it.
_load_lock = threading.Lock()


@dataclasses.dataclass(frozen=True, slots=True)
class Program:
    run: Callable[[dict[str, Any]], Any]
    arguments: list[str] | None  # in order; None if forward takes a single dict with any keys
    required: list[str]
    devices: dict[str, Any] = dataclasses.field(default_factory=dict)  # that arguments must be on


def load_program(torch: Any, path: Path, device: str | None) -> Program:
    """Load either format. The file's contents tell which, since a config may give it any name.

    With no `device`, every tensor stays on the device that it was saved from.
    """
    filenames: set[str] = set()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            filenames = {name.rpartition("/")[2] for name in archive.namelist()}
    if filenames & {"archive_format", "serialized_exported_program.json"}:
        load = _load_exported
    elif "constants.pkl" in filenames:
        load = _load_script
    else:
        raise InvalidConfig(
            f"{path} was not written by torch.export.save or torch.jit.save. "
            "A file from torch.save has no program to run"
        )
    with _load_lock, _without_torch_warnings():
        return load(torch, path, device)


@contextlib.contextmanager
def _without_torch_warnings() -> Iterator[None]:
    """Silence the warnings of PyTorch's loaders, which would fail a load under `-W error`.

    `warnings.catch_warnings` is not used, because on exit it would undo any changes that other
    threads had made to the filters.
    """
    ignore_torch = ("ignore", None, Warning, re.compile(r"(torch|copyreg)\b"), 0)
    filters = cast(list[Any], warnings.filters)
    filters.insert(0, ignore_torch)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(ignore_torch)


def _load_script(torch: Any, path: Path, device: str | None) -> Program:
    module = torch.jit.load(str(path), map_location=device).eval()
    arguments = module.forward.schema.arguments[1:]
    if len(arguments) == 1 and arguments[0].type.kind() == "DictType":
        return Program(module, None, [])
    defaults = {
        argument.name: None
        for argument in arguments
        if argument.type.kind() == "OptionalType" and not argument.has_default_value()
    }
    return Program(
        lambda values: module.forward(**defaults | values),
        [argument.name for argument in arguments],
        [a.name for a in arguments if not a.has_default_value() and a.name not in defaults],
    )


def _load_exported(torch: Any, path: Path, device: str | None) -> Program:
    with path.open("rb") as file:  # Given a path, PyTorch would require the suffix .pt2.
        exported = torch.export.load(file)
    if device is not None:
        passes = importlib.import_module("torch.export.passes")
        exported = passes.move_to_device_pass(exported, device)
    module = exported.module()

    # The module must be called as it was when exported: the same nesting, keywords and constants.
    layout = exported.call_spec.in_spec
    leaves = [s.arg for s in exported.graph_signature.input_specs if s.kind.name == "USER_INPUT"]
    names = [leaf.name for leaf in leaves]
    args, kwargs = layout.unflatten(range(len(leaves)))
    positional = exported.module_call_graph[0].signature.forward_arg_names or ()
    # The graph's input names are lower-cased, so prefer the argument names of forward itself.
    source_names = dict(zip(positional, args, strict=False)) | kwargs
    if len(source_names) == 1 and isinstance(only := next(iter(source_names.values())), dict):
        source_names = only
    for name, index in source_names.items():
        if isinstance(index, int):
            names[index] = name
    constants = {
        name: leaf.value for name, leaf in zip(names, leaves, strict=True) if hasattr(leaf, "value")
    }

    def run(values: dict[str, Any]) -> Any:
        values = constants | values
        args, kwargs = layout.unflatten([values[name] for name in names])
        return module(*args, **kwargs)

    arguments = [name for name in names if name not in constants]
    examples = {node.name: node.meta.get("val") for node in exported.graph.nodes}
    devices = {
        name: example.device
        for name, leaf in zip(names, leaves, strict=True)
        if device is None and isinstance(example := examples.get(leaf.name), torch.Tensor)
    }
    return Program(run, arguments, arguments, devices)

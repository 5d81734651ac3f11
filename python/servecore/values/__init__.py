"""The Python half of the codec: classes, rare dtypes and other libraries' tensors."""

from servecore import _core
from servecore.values import dtypes, gpu, nodes
from servecore.values.nodes import register_node
from servecore.values.types.torch import find_torch

__all__ = ["register_node"]

_core.install_hooks(
    split_node=nodes.split,
    resolve_node=nodes.resolve,
    name_dtype=dtypes.name_of,
    parse_dtype=dtypes.parse,
    find_torch=find_torch,
    describe_device_tensor=gpu.describe,
    export_device_tensor=gpu.export,
    parse_device_type=gpu.parse,
)

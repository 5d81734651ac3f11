"""Containers with one element for each row, to and from the forms that the native code splits.

Those forms are lists, tuples, NumPy arrays of plain data, PyTorch tensors and device tensors.
Any other container becomes one of them, with a `kind`: a small tree that says what it was.
"""

import math
from typing import Any

import numpy as np

from servecore.values import dtypes, frameworks, gpu
from servecore.values.codec import Refused


def as_column(name: str, value: Any) -> tuple[Any, Any] | None:
    """Return the container's kind and its native form, or None if it is not a container of rows."""
    cls = type(value)
    if cls is list or cls is tuple:
        return cls.__name__, value
    try:
        if cls is np.ndarray:
            if value.dtype.kind not in "OTSU" or value.ndim == 0:
                return "tensor", value
            # Strings go by value, so that the width of the batch's longest does not matter.
            is_text = value.dtype.kind in "SU"
            elements = value.dtype.kind if is_text else frameworks.describe_elements(value.dtype)
            rows = value.reshape(len(value), math.prod(value.shape[1:])).tolist()
            return ("strings" if is_text else "objects", elements, value.shape[1:]), rows
        if ((torch := frameworks.find_torch()) and cls is torch.Tensor) or gpu.is_device_tensor(
            value
        ):
            return "tensor", value
        if frameworks.is_jax_array(value):
            host, *placement = frameworks.split_jax(value)
            return ("jax", *placement), host
    except Refused as refusal:
        raise TypeError(f"cannot cache {name}: {refusal}") from None
    return None


def as_output_column(name: str, value: Any) -> tuple[Any, Any] | None:
    """As `as_column`, with all that `from_output_column` needs."""
    found = as_column(name, value)
    if found is not None and found[0][0] == "strings":
        return found[0], [(value.dtype.str.encode(), row) for row in found[1]]
    return found


def from_output_column(kind: Any, column: Any) -> Any:
    match kind:
        case ("strings", _, shape):
            widest = max((dtypes.parse(name) for name, _ in column), key=lambda d: d.itemsize)
            return np.array([row for _, row in column], widest).reshape(len(column), *shape)
        case ("objects", described, shape):
            elements = [element for row in column for element in row]
            return frameworks.array_of_objects(elements, described).reshape(len(column), *shape)
        case ("jax", *placement):
            return frameworks.rebuild_jax((column, *placement))
    return column


def take(value: Any, rows: list[int]) -> Any:
    """Return these rows, in the same type of container."""
    if type(value) in (list, tuple):
        return type(value)([value[row] for row in rows])
    with gpu.its_device(value):
        return value[np.array(rows)]

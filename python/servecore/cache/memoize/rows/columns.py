"""Converts columns to and from the forms that the extension can split into rows.

A column is a container with one element for each row. The extension splits lists, tuples, NumPy
arrays of plain data, PyTorch tensors and device tensors. Any other column is converted to one of
those, and its `kind`, a small tree, records how to convert it back.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from servecore.extras import package_of
from servecore.values import dtypes, gpu
from servecore.values.codec import UnsupportedValue
from servecore.values.types.jax import is_jax_array, rebuild_jax, split_jax
from servecore.values.types.numpy import array_of_objects, describe_elements
from servecore.values.types.torch import find_torch

Columns = list[tuple[str, Any]]  # each with its name, for errors
Convert = Callable[[str, Any], tuple[Any, Any] | None]


def as_column(name: str, value: Any) -> tuple[Any, Any] | None:
    """Return a column's kind and the form that the extension splits, or None for a non-column."""
    cls = type(value)
    if cls is list or cls is tuple:
        return cls.__name__, value
    try:
        if cls is np.ndarray:
            if value.dtype.kind not in "OTSUV" or value.ndim == 0:
                return "tensor", value
            if value.dtype.kind == "V":
                return None if value.dtype.names else ("tensor", value)
            # The dtype's width depends on the batch's longest string, so it stays out of the kind.
            is_text = value.dtype.kind in "SU"
            elements = value.dtype.kind if is_text else describe_elements(value.dtype)
            rows = value.reshape(len(value), math.prod(value.shape[1:])).tolist()
            return ("strings" if is_text else "objects", elements, value.shape[1:]), rows
        if ((torch := find_torch()) and cls is torch.Tensor) or gpu.is_device_tensor(value):
            return "tensor", value
        if is_jax_array(value):
            host, *placement = split_jax(value)
            return ("jax", *placement), host
    except UnsupportedValue as refusal:
        raise TypeError(f"cannot cache {name}: {refusal}") from None
    return None


def as_output_column(name: str, value: Any) -> tuple[Any, Any] | None:
    """Like `as_column`, but keeps the width of a string dtype, to restore the output exactly."""
    found = as_column(name, value)
    if found is not None and found[0][0] == "strings":
        return found[0], [(value.dtype.str.encode(), row) for row in found[1]]
    return found


def from_output_column(kind: Any, column: Any) -> Any:
    """The inverse of `as_output_column`."""
    match kind:
        case ("strings", _, shape):
            widest = max((dtypes.parse(name) for name, _ in column), key=lambda d: d.itemsize)
            return np.array([row for _, row in column], widest).reshape(len(column), *shape)
        case ("objects", described, shape):
            elements = [element for row in column for element in row]
            return array_of_objects(elements, described).reshape(len(column), *shape)
        case ("jax", *placement):
            return rebuild_jax((column, *placement))
    return column


def shape_column(name: str, shape: tuple[int, ...]) -> tuple[str, Any]:
    """Return a column with no data, which shows a container's row count and its other axes."""
    return name, np.empty((*shape, 0), np.uint8)


def take(value: Any, rows: list[int] | None) -> Any:
    """Return these rows, or all of them, in the same type of container."""
    if rows is None:
        return value
    if type(value) in (list, tuple):
        return type(value)([value[row] for row in rows])
    with gpu.device_context(value):
        return _complete(value[np.array(rows)])


def join(values: list[Any]) -> Any:
    """Return the rows of several containers of one type, dtype and row shape, in another such."""
    first = values[0]
    if type(first) in (list, tuple):
        return type(first)([row for value in values for row in value])
    if type(first) is np.ndarray:  # strings take the widest dtype, and all else keeps its own
        is_text = first.dtype.kind in "SU"
        return np.concatenate(values, dtype=None if is_text else first.dtype)
    if is_jax_array(first):
        return sys.modules["jax"].numpy.concatenate(values)
    with gpu.device_context(first):
        return _complete(sys.modules[package_of(type(first))].concatenate(values))


def _complete(copy: Any) -> Any:
    """The function may read its argument on any stream, if its caller had waited for it."""
    if not is_jax_array(copy):
        gpu.wait_for([copy])
    return copy

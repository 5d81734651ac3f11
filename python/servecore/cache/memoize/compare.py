"""Inspects and compares the trees in a batch's output, for masks and for audits."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.values import gpu, nodes
from servecore.values.types.jax import is_jax_array
from servecore.values.types.torch import find_torch


def has_axis(value: Any, length: int) -> bool:
    """Whether any tensor or sequence in the tree has an axis of this length."""
    if _is_tensor(value):
        return length in value.shape
    if type(value) in (list, tuple) and len(value) == length:
        return True
    return any(has_axis(child, length) for child in _children(value) or ())


def is_close(left: Any, right: Any, rtol: float, atol: float) -> bool:
    """Whether two trees are equal, allowing floating-point numbers to differ by the tolerance."""
    if type(left) is not type(right):
        return False
    if isinstance(left, float) or _is_tensor(left):
        first, second = _as_numpy(left), _as_numpy(right)
        if first.shape != second.shape or first.dtype.names != second.dtype.names:
            return False
        if fields := first.dtype.names:
            return all(is_close(first[field], second[field], rtol, atol) for field in fields)
        if first.dtype.kind in "OV" or second.dtype.kind in "OV":
            return is_close(first.tolist(), second.tolist(), rtol, atol)
        if first.dtype.kind in "fc":
            return np.allclose(first, second, rtol=rtol, atol=atol, equal_nan=True)
        return np.array_equal(first, second, equal_nan=first.dtype.kind in "mM")
    lefts, rights = _children(left), _children(right)
    if lefts is None or rights is None:
        return bool(left == right)
    if len(lefts) != len(rights) or (type(left) is dict and list(left) != list(right)):
        return False
    return all(is_close(a, b, rtol, atol) for a, b in zip(lefts, rights, strict=True))


def _is_tensor(value: Any) -> bool:
    torch_tensor = getattr(find_torch(), "Tensor", ())
    return (
        isinstance(value, (np.ndarray, np.generic, torch_tensor))
        or gpu.is_device_tensor(value)
        or is_jax_array(value)
    )


def _children(value: Any) -> Any:
    if type(value) in (list, tuple):
        return value
    if type(value) is dict:
        return value.values()
    if value is None or isinstance(value, str | bytes | int | float):
        return None
    parts = nodes.split(value)
    return None if isinstance(parts, str) else parts[1]


def _as_numpy(value: Any) -> NDArray[Any]:
    if (torch := find_torch()) and isinstance(value, torch.Tensor):
        if value.is_floating_point() or value.is_complex():
            value = value.to(torch.complex128 if value.is_complex() else torch.float64)
        value = value.numpy(force=True)
    array = gpu.to_host(value) if gpu.is_device_tensor(value) else np.asarray(value)
    return array.astype(np.float64) if array.dtype.type.__module__ == "ml_dtypes" else array

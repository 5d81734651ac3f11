"""Converts between Triton's data type names, such as "TYPE_FP32", and NumPy dtypes."""

import functools
from typing import Any

import numpy as np

from servecore.extras import require
from servecore.values.gpu import dtype_name

_NUMPY_NAMES = {
    "TYPE_BOOL": "bool",
    **{f"TYPE_UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"TYPE_INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"TYPE_FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "TYPE_STRING": "object",
    "TYPE_BF16": "bfloat16",
}
DATA_TYPES = tuple(_NUMPY_NAMES)  # Triton numbers the data types in this order, from 1.
_TRITON_NAMES = {numpy_name: name for name, numpy_name in _NUMPY_NAMES.items()}


def numpy_dtype(data_type: str) -> np.dtype[Any]:
    """Return the dtype for a Triton data type. Raises KeyError if it is not in DATA_TYPES."""
    if data_type == "TYPE_BF16":
        require("ml_dtypes", extra="models")
    return np.dtype(_NUMPY_NAMES[data_type])


@functools.lru_cache(256)  # a dtype's name takes microseconds to make
def data_type_of(dtype: np.dtype[Any]) -> str | None:
    """Return the Triton data type for a NumPy dtype, or None if there is none."""
    if dtype.kind in "SUT":
        return "TYPE_STRING"
    return _TRITON_NAMES.get(dtype.name) if dtype.isnative else None


def data_type_in(tensor: Any) -> str | None:
    """Return the Triton data type of a NumPy array or device tensor, or None if there is none."""
    if isinstance(tensor, np.ndarray | np.generic):
        return data_type_of(tensor.dtype)
    return _TRITON_NAMES.get(dtype_name(tensor))

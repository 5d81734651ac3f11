"""Triton's names for element types."""

from typing import Any

import numpy as np

from servecore.extras import require
from servecore.values.gpu import dtype_name

_NUMPY_NAMES = {
    "TYPE_BOOL": "bool",
    **{f"TYPE_UINT{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"TYPE_INT{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"TYPE_FP{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "TYPE_BF16": "bfloat16",
    "TYPE_STRING": "object",
}
DATA_TYPES = tuple(_NUMPY_NAMES)
_TRITON_NAMES = {numpy_name: name for name, numpy_name in _NUMPY_NAMES.items()}


def numpy_dtype(data_type: str) -> np.dtype[Any]:
    """Return the dtype for a name such as "TYPE_FP32". Raises KeyError for any other name."""
    if data_type == "TYPE_BF16":
        require("ml_dtypes", extra="models")
    return np.dtype(_NUMPY_NAMES[data_type])


def data_type_of(dtype: np.dtype[Any]) -> str | None:
    """Return Triton's name for a dtype, or None if it has none."""
    if dtype.kind in "SUT":
        return "TYPE_STRING"
    return _TRITON_NAMES.get(dtype.name) if dtype.isnative else None


def data_type_in(tensor: Any) -> str | None:
    """As `data_type_of`, for the elements of a NumPy array or a device tensor."""
    if isinstance(tensor, np.ndarray | np.generic):
        return data_type_of(tensor.dtype)
    return _TRITON_NAMES.get(dtype_name(tensor))

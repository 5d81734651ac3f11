"""Converts string tensors between servecore's arrays of bytes and the frameworks' arrays of str."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.errors import InvalidRequest


def as_bytes(array: NDArray[Any]) -> NDArray[np.object_]:
    """Return a new array of bytes. As in Triton, other elements become `str(x)` in UTF-8."""
    items = [bytes(x) if isinstance(x, bytes) else str(x).encode() for x in array.ravel().tolist()]
    return np.array(items, dtype=object).reshape(array.shape)


def as_text(name: str, array: NDArray[Any]) -> NDArray[np.object_]:
    """Decode an input into a new array of str. `name` is for the error message."""
    try:
        items = [x.decode() if isinstance(x, bytes) else x for x in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"input {name!r} must be UTF-8 for this model: {error}") from None
    return np.array(items, dtype=object).reshape(array.shape)

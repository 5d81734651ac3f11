"""String tensors: object arrays of bytes here, and text inside the frameworks."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.errors import InvalidRequest


def as_bytes(array: NDArray[Any]) -> NDArray[np.object_]:
    """Return a new array of bytes. As in Triton, any other element becomes its `str` in UTF-8."""
    items = [bytes(x) if isinstance(x, bytes) else str(x).encode() for x in array.ravel().tolist()]
    return np.array(items, dtype=object).reshape(array.shape)


def as_text(name: str, array: NDArray[Any]) -> NDArray[np.object_]:
    """Return the input called `name` as a new array of str."""
    try:
        items = [x.decode() if isinstance(x, bytes) else x for x in array.ravel().tolist()]
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"input {name!r} must be UTF-8 for this model: {error}") from None
    return np.array(items, dtype=object).reshape(array.shape)

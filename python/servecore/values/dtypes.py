"""Names for the NumPy dtypes that have no code of their own in the encoding."""

import functools
import re
import sys
from typing import Any

import numpy as np

# Only dtypes whose elements are plain bytes: no objects, no fields, and no size of zero.
_PLAIN = re.compile(rb"[<>|]([biufcSUV][1-9]\d{0,9}|[Mm]8(\[\d{0,10}[A-Za-z]{1,2}\])?)")
_ML_DTYPES = re.compile(rb"([<>=|])ml_dtypes\.(\w{1,32})")


def name_of(dtype: np.dtype[Any]) -> bytes | str:
    """Return the bytes that `parse` turns back into this dtype, or a str: why it is unsupported."""
    if dtype.metadata is not None:
        return "its dtype has metadata, which would be lost."
    if dtype.fields is not None:
        return "structured dtypes are not supported. Use a dict with an array for each field."
    if dtype.type.__module__ == "ml_dtypes":
        return f"{dtype.byteorder}ml_dtypes.{dtype.type.__name__}".encode()
    name = dtype.str.encode()
    if _PLAIN.fullmatch(name) and dtype.isbuiltin != 2 and parse(name) == dtype:
        return name
    return f"arrays of dtype {dtype} are not supported."


@functools.lru_cache(maxsize=256)
def parse(name: bytes) -> np.dtype[Any]:
    """Return the dtype for an untrusted name. Imports nothing."""
    if _PLAIN.fullmatch(name):
        return np.dtype(name.decode())
    if match := _ML_DTYPES.fullmatch(name):
        scalar = vars(sys.modules["ml_dtypes"]).get(match[2].decode())
        if isinstance(scalar, type) and issubclass(scalar, np.generic):
            dtype: np.dtype[Any] = np.dtype(scalar)
            return dtype if match[1] in b"=|" else dtype.newbyteorder("S")
    raise ValueError(f"unknown dtype {name[:64]!r}")

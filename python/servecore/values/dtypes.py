"""Names for the NumPy dtypes that have no code of their own in the encoding."""

import functools
import json
import math
import re
import sys
from typing import Any

import numpy as np

from servecore.values.codec import UnsupportedValue, expect

# Only dtypes whose elements are plain bytes: no objects, no fields, and no size of zero.
_PLAIN = re.compile(rb"[<>|]([biufcSUV][1-9]\d{0,9}|[Mm]8(\[\d{0,10}[A-Za-z]{1,2}\])?)")
_ML_DTYPES = re.compile(rb"([<>=|])ml_dtypes\.(\w{1,32})")
_MAX_DEPTH = 16  # of fields within fields


def name_of(dtype: np.dtype[Any]) -> bytes | str:
    """Return the bytes that `parse` turns back into this dtype, or a str: why it is unsupported."""
    if dtype.metadata is not None:
        return "its dtype has metadata, which would be lost."
    if dtype.fields is not None:
        try:
            return json.dumps(_describe(dtype, 0), separators=(",", ":")).encode()
        except UnsupportedValue as refusal:
            return str(refusal)
    if dtype.type.__module__ == "ml_dtypes":
        return f"{dtype.byteorder}ml_dtypes.{dtype.type.__name__}".encode()
    name = dtype.str.encode()
    if _PLAIN.fullmatch(name) and dtype.isbuiltin != 2 and _parse_unstructured(name) == dtype:
        return name
    return f"arrays of dtype {dtype} are not supported."


def parse(name: bytes) -> np.dtype[Any]:
    """Return the dtype for an untrusted name. Its elements are plain bytes. Imports nothing."""
    if not name.startswith(b"["):
        return _parse_unstructured(name)
    if (dtype := parse_structured(name)).hasobject:
        raise ValueError("objects cannot be read from bytes")
    return dtype


def parse_structured(name: bytes) -> np.dtype[Any]:
    """Like `parse`, but allows object fields.

    The result is never cached, because assigning to a dtype's `names` changes it in place.
    """
    return _build(json.loads(name.decode("ascii")), 0)  # given bytes, json picks a codec to import


@functools.lru_cache(maxsize=256)
def _parse_unstructured(name: bytes) -> np.dtype[Any]:
    if _PLAIN.fullmatch(name):
        return np.dtype(name.decode())
    if match := _ML_DTYPES.fullmatch(name):
        scalar = vars(sys.modules["ml_dtypes"]).get(match[2].decode())
        if isinstance(scalar, type) and issubclass(scalar, np.generic):
            dtype: np.dtype[Any] = np.dtype(scalar)
            return dtype if match[1] in b"=|" else dtype.newbyteorder("S")
    raise ValueError(f"unknown dtype {name[:64]!r}")


def _describe(dtype: Any, depth: int) -> Any:
    """Describe a structured dtype, or one of its fields, for `_build`."""
    if dtype.metadata is not None:
        raise UnsupportedValue("its dtype has metadata, which would be lost.")
    if dtype.itemsize == 0 or depth > _MAX_DEPTH:
        raise UnsupportedValue("its dtype has an empty field, or is nested too deeply.")
    if dtype.subdtype is not None:
        return [_describe(dtype.base, depth + 1), dtype.shape]
    if dtype.names is None:
        if dtype.char in "OqQ" and dtype.isnative:  # `dtype.str` would confuse "q" with "l"
            return dtype.char
        if isinstance(name := name_of(dtype), str):
            raise UnsupportedValue(name)
        return name.decode()
    if dtype.type not in (np.void, np.record):
        raise UnsupportedValue(f"arrays of dtype {dtype} are not supported.")
    fields = []
    for field in dtype.names:
        inner, offset, title = (*dtype.fields[field], None)[:3]
        if type(field) is not str or not (title is None or type(title) is str):
            raise UnsupportedValue(f"the name or title of its field {field!r} is not a str.")
        fields.append([field, _describe(inner, depth + 1), offset, title])
    if not fields:
        raise UnsupportedValue("its structured dtype has no fields.")
    return [fields, dtype.itemsize, dtype.isalignedstruct, dtype.type is np.record]


def _build(described: Any, depth: int) -> np.dtype[Any]:
    if type(described) is str:
        is_code = described in ("O", "q", "Q")
        return np.dtype(described) if is_code else _parse_unstructured(described.encode())
    if depth > _MAX_DEPTH:
        raise ValueError("a dtype is nested too deeply")
    if len(described) == 2:
        base, shape = _build(described[0], depth + 1), tuple(described[1])
        dtype = np.dtype((base, shape))
        if depth == 0 or not 0 < dtype.itemsize == base.itemsize * math.prod(shape):
            raise ValueError("a subarray is empty, too large, or not a field")
        return dtype
    fields, size, aligned, is_record = expect(described, list, int, bool, bool)
    names, inner, offsets, titles = zip(*fields, strict=True)
    formats = [_build(each, depth + 1) for each in inner]
    # NumPy adds these as C ints, which could overflow.
    if not all(0 <= at <= size - f.itemsize for at, f in zip(offsets, formats, strict=True)):
        raise ValueError("a field lies outside its element")
    layout: Any = {"names": names, "formats": formats, "offsets": offsets, "titles": titles}
    dtype = np.dtype(layout | {"itemsize": size}, align=aligned)
    return np.dtype((np.record, dtype)) if is_record else dtype

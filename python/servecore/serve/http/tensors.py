"""The protocol's tensors, as JSON lists and as bytes."""

import itertools
import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.errors import InvalidRequest
from servecore.serve.datatypes import name_of
from servecore.serve.errors import brief

Array = NDArray[Any]

MAX_STRINGS = 1 << 20  # in one request
_MAX_AXES = 32
_QUICKER_TO_COPY_BYTES = 1 << 14
_JSON_TYPES: dict[str, set[type]] = {"O": {str}, "b": {bool}, "i": {int}, "u": {int}}
_LENGTH = struct.Struct("<I")


def check_shape(shape: list[Any]) -> tuple[int, ...]:
    if len(shape) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in shape):
        raise InvalidRequest(f"its shape must be up to {_MAX_AXES} integers, none negative")
    if math.prod(filter(None, shape)) >= 2**56:
        raise InvalidRequest("its shape is too large")
    return tuple(shape)


def from_bytes(data: memoryview, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """A numeric array is a view of `data`, not a copy."""
    count = math.prod(shape)
    if dtype.kind == "O":
        return np.fromiter(_split_strings(bytes(data), count), object, count).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidRequest(
            f"its shape {list(shape)} needs {count * dtype.itemsize} bytes, but it has {len(data)}"
        )
    array = np.ndarray(shape, dtype, data)
    if dtype.kind == "b" and count and array.view(np.uint8).max() > 1:
        raise InvalidRequest("each byte of a BOOL must be 0 or 1")
    return array


def from_list(data: list[Any], dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """`data` is flat, or nested as the shape is."""
    if data and type(data[0]) is list:
        data = _flatten(data, shape)
    if len(data) != math.prod(shape):
        raise InvalidRequest(
            f"its shape {list(shape)} needs {math.prod(shape)} elements, but it has {len(data)}"
        )
    allowed = _JSON_TYPES.get(dtype.kind, {int, float})
    if not allowed.issuperset(map(type, data)):
        wrong = next(item for item in data if type(item) not in allowed)
        raise InvalidRequest(f"its data has {brief(wrong)}, which is no {name_of(dtype)}")
    try:
        return _convert(data, dtype).reshape(shape)
    except (OverflowError, UnicodeEncodeError) as error:
        raise InvalidRequest(f"its data does not fit {name_of(dtype)}: {error}") from None


def to_bytes(array: Array) -> bytes | memoryview:
    if array.dtype.kind not in "OSUT":
        if array.nbytes <= _QUICKER_TO_COPY_BYTES:
            return array.tobytes()
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    items = [x if isinstance(x, bytes) else x.encode() for x in array.ravel().tolist()]
    return b"".join([_LENGTH.pack(len(item)) + item for item in items])


def to_list(array: Array) -> list[Any]:
    """Raises UnicodeDecodeError for bytes that JSON cannot carry."""
    items: list[Any] = array.ravel().tolist()
    if array.dtype.kind in "OS":
        return [item.decode() if isinstance(item, bytes) else item for item in items]
    return items


def _convert(data: list[Any], dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "O":
        return np.fromiter(map(str.encode, data), object, len(data))
    if dtype.kind in "iu" and data:
        limits = np.iinfo(dtype)
        if min(data) < limits.min or max(data) > limits.max:
            raise OverflowError(f"the range is {limits.min} to {limits.max}")
    if dtype.kind in "biu":
        return np.array(data, dtype)
    exact = np.array(data, np.float64)
    with np.errstate(over="ignore"):
        array = exact.astype(dtype)
    if (lost := np.isinf(array) & np.isfinite(exact)).any():
        raise OverflowError(f"{exact[lost][0]} is too large")
    return array


def _flatten(data: list[Any], shape: tuple[int, ...]) -> list[Any]:
    level = [data]
    for extent in shape:
        if not all(type(row) is list and len(row) == extent for row in level):
            raise InvalidRequest(f"its data is not nested as its shape {list(shape)} says")
        level = list(itertools.chain.from_iterable(level))
    return level


def _split_strings(data: bytes, count: int) -> list[bytes]:
    items, end = list[bytes](), 0
    while len(items) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        items.append(data[start:end])
    if len(items) != count or end != len(data):
        raise InvalidRequest(
            f"its {len(data)} bytes are not {count} strings, each after its length in 4 bytes"
        )
    return items

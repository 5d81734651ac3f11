"""The protocol's tensors as bytes, which are the same over HTTP and gRPC."""

import io
import itertools
import math
import struct
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.errors import InvalidRequest

Array = NDArray[Any]

MAX_TENSORS = 4096  # of a request's inputs, or of its outputs
MAX_STRINGS = 1 << 20  # in one request
_MAX_AXES = 32
_QUICKER_TO_COPY_BYTES = 1 << 14
_LENGTH = struct.Struct("<I")


def check_shape(extents: Iterable[Any]) -> tuple[int, ...]:
    shape = tuple(itertools.islice(extents, _MAX_AXES + 1))
    if len(shape) > _MAX_AXES or not all(type(n) is int and n >= 0 for n in shape):
        raise InvalidRequest(f"its shape must be up to {_MAX_AXES} integers, none negative")
    if math.prod(filter(None, shape)) >= 2**56:
        raise InvalidRequest("its shape is too large")
    return shape


def from_bytes(data: memoryview, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """A numeric array is a view of `data`, not a copy."""
    count = math.prod(shape)
    if dtype.kind == "O":
        return np.fromiter(_split_strings(data, count), object, count).reshape(shape)
    if len(data) != count * dtype.itemsize:
        raise InvalidRequest(
            f"its shape {list(shape)} needs {count * dtype.itemsize} bytes, but it has {len(data)}"
        )
    array = np.ndarray(shape, dtype, data)
    if dtype.kind == "b" and count and array.view(np.uint8).max() > 1:
        raise InvalidRequest("each byte of a BOOL must be 0 or 1")
    return array


def to_bytes(array: Array) -> bytes | memoryview:
    if array.dtype.kind not in "OSUT":
        if array.nbytes <= _QUICKER_TO_COPY_BYTES:
            return array.tobytes()
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    data = io.BytesIO()
    for item in array.flat:
        string = item if isinstance(item, bytes) else item.encode()
        data.write(_LENGTH.pack(len(string)))
        data.write(string)
    return data.getvalue()


def _split_strings(data: memoryview, count: int) -> list[bytes]:
    strings, end = list[bytes](), 0
    while len(strings) < count and end + _LENGTH.size <= len(data):
        start = end + _LENGTH.size
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(bytes(data[start:end]))
    if len(strings) != count or end != len(data):
        raise InvalidRequest(
            f"its {len(data)} bytes are not {count} strings, each after its length in 4 bytes"
        )
    return strings

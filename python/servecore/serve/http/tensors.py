"""The protocol's tensors, as JSON lists."""

import codecs
import itertools
import json
import math
import struct
from collections.abc import Iterator
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from servecore.errors import InvalidRequest
from servecore.serve.datatypes import name_of
from servecore.serve.errors import brief
from servecore.serve.http.json_fields import kind_of
from servecore.serve.http.json_reader import PIECE_BYTES, Large

Array = NDArray[Any]

_JSON_TYPES: dict[str, set[type]] = {"O": {str}, "b": {bool}, "i": {int}, "u": {int}}
_PIECE_ELEMENTS = 1 << 12
_FP32, _FLOATS = np.dtype("<f4"), list[float]

_to_json = json.JSONEncoder(separators=(",", ":")).encode


def from_json(data: list[Any] | Large, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Array:
    """`data` may be nested in any way."""
    count = math.prod(shape)
    if dtype == _FP32 and type(data) is list and len(data) == count:
        try:  # the usual case, in half the time
            array = np.empty(shape, dtype)
            struct.pack_into(f"<{count}f", array.data, 0, *msgspec.convert(data, _FLOATS))
            return array
        except (ValueError, OverflowError):
            pass
    # The shape is only a claim, so no more is allocated than the text could fill.
    most = len(data.text) if isinstance(data, Large) else PIECE_BYTES
    array, found = np.empty(count if count <= most else 0, dtype), 0
    for piece in _flat_pieces(data):
        if (found := found + len(piece)) <= len(array):
            array[found - len(piece) : found] = _convert(piece, dtype)
    if found != count:
        raise InvalidRequest(f"its shape {list(shape)} needs {count} elements, but it has {found}")
    return array.reshape(shape)


def to_json(array: Array) -> Iterator[bytes]:
    """Yield the elements and their commas, in pieces of a bounded size.

    Raises UnicodeDecodeError for bytes that JSON cannot carry.
    """
    flat = array.ravel()
    for start in range(0, len(flat), _PIECE_ELEMENTS):
        if start:
            yield b","
        piece = flat[start : start + _PIECE_ELEMENTS].tolist()
        if array.dtype.kind in "OSUT":
            yield from _quoted(piece)
        elif b"n" in (text := msgspec.json.encode(piece)):  # it writes null for NaN and Infinity
            yield _to_json(piece)[1:-1].encode()
        else:
            yield text[1:-1]


def _quoted(strings: list[Any]) -> Iterator[bytes]:
    if sum(map(len, strings)) <= PIECE_BYTES:
        yield _to_json([x.decode() if isinstance(x, bytes) else x for x in strings])[1:-1].encode()
    elif half := len(strings) // 2:
        yield from itertools.chain(_quoted(strings[:half]), [b","], _quoted(strings[half:]))
    else:
        (string,) = strings
        pieces = (string[at : at + PIECE_BYTES] for at in range(0, len(string), PIECE_BYTES))
        yield b'"'
        for piece in codecs.iterdecode(pieces, "utf-8") if isinstance(string, bytes) else pieces:
            yield _to_json(piece)[1:-1].encode()
        yield b'"'


def _convert(data: list[Any], dtype: np.dtype[Any]) -> Array:
    allowed = _JSON_TYPES.get(dtype.kind, {int, float})
    if not allowed.issuperset(map(type, data)):
        for item in data:
            if kind_of(item) not in allowed:
                raise InvalidRequest(f"its data has {brief(item)}, which is no {name_of(dtype)}")
    try:
        return _cast(data, dtype)
    except (OverflowError, UnicodeEncodeError) as error:
        raise InvalidRequest(f"its data does not fit {name_of(dtype)}: {error}") from None


def _cast(data: list[Any], dtype: np.dtype[Any]) -> Array:
    if dtype.kind == "O":
        return np.fromiter([string.encode() for string in data], object, len(data))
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


def _flat_pieces(data: list[Any] | Large) -> Iterator[list[Any]]:
    for piece in data.pieces() if isinstance(data, Large) else [data]:
        if piece and type(piece[0]) is Large and piece[0].kind is list:
            yield from _flat_pieces(piece[0])
        else:
            yield _flatten(piece)


def _flatten(data: list[Any]) -> list[Any]:
    while (types := set(map(type, data))) == {list}:
        data = list(itertools.chain.from_iterable(data))
    if list not in types:
        return data
    flat, unread = [], data[::-1]
    while unread:
        if type(item := unread.pop()) is list:
            unread += item[::-1]
        else:
            flat.append(item)
    return flat

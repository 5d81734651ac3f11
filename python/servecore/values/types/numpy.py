"""The NumPy values that the extension does not read itself."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.values import dtypes
from servecore.values.codec import Children, Codec, UnsupportedValue, expect

_NAMES: dict[type, bytes] = {
    np.ndarray: b"numpy.ndarray",
    np.recarray: b"numpy.recarray",
    np.void: b"numpy.void",
    np.record: b"numpy.void",
    np.str_: b"numpy.str_",
    np.bytes_: b"numpy.bytes_",
}


def name_for(value: object) -> bytes | None:
    if type(value) is np.ndarray and value.dtype.names is not None:
        return b"numpy.structured"
    return b"numpy.dtype" if isinstance(value, np.dtype) else _NAMES.get(type(value))


def describe_elements(dtype: np.dtype[Any]) -> Children:
    """Describe an object dtype or a StringDType as a tree."""
    if dtype.metadata is not None:
        raise UnsupportedValue("its dtype has metadata, which would be lost.")
    if dtype.kind == "O":
        return ()
    string_dtype: Any = dtype
    return (string_dtype.coerce, *([string_dtype.na_object] if hasattr(dtype, "na_object") else []))


def array_of_objects(elements: list[Any], described: Children) -> NDArray[Any]:
    """Return a flat array of the dtype that `describe_elements` described."""
    objects = np.fromiter(elements, dtype=object, count=len(elements))
    if not described:
        return objects
    options = dict(zip(("coerce", "na_object"), described, strict=False))
    return objects.astype(np.dtypes.StringDType(**options))


def _split_objects(array: NDArray[Any]) -> Children:
    return array.ravel().tolist(), array.shape, describe_elements(array.dtype)


def _rebuild_objects(children: Children) -> NDArray[Any]:
    elements, shape, described = expect(children, list, tuple, tuple)
    return array_of_objects(elements, described).reshape(shape)


def _split_structured(array: NDArray[Any]) -> Children:
    """Split an array that has object fields. The extension reads other structured arrays."""
    if isinstance(name := dtypes.name_of(array.dtype), str):
        raise UnsupportedValue(name)
    if _is_mostly_padding(array.dtype):
        raise UnsupportedValue(
            "its dtype has objects and is mostly padding. Use numpy.lib.recfunctions.repack_fields."
        )
    return name, array.shape, {field: array[field] for field in array.dtype.names or ()}


def _is_mostly_padding(dtype: Any) -> bool:
    return bool(dtype.itemsize > 64 * sum(dtype[field].itemsize for field in dtype.names))


def _rebuild_structured(children: Children) -> NDArray[Any]:
    name, shape, columns = expect(children, bytes, tuple, dict)
    dtype: Any = dtypes.parse_structured(name)
    count = math.prod(np.broadcast_to(0, shape).shape)  # NumPy validates the shape
    sizes = {field: count * dtype[field].itemsize for field in dtype.names}
    expect(columns.values(), *[np.ndarray] * len(sizes))
    # This check bounds the allocation by the size of the columns.
    if _is_mostly_padding(dtype) or any(columns[field].nbytes != sizes[field] for field in sizes):
        raise ValueError("the fields do not fit their array")
    array = np.zeros(shape, dtype)
    for field in dtype.names:
        target, column = array[field], columns[field]
        if (target.shape, target.dtype) != (column.shape, column.dtype):
            raise ValueError("the fields do not fit their array")
        target[...] = column
    return array


def _split_recarray(array: Any) -> Children:
    if vars(array):
        raise UnsupportedValue(f"its attribute {min(vars(array))!r} would be lost.")
    return (array.view(np.ndarray),)


def _split_dtype(dtype: np.dtype[Any]) -> Children:
    """A dtype is stored as an empty array of it."""
    if (empty := np.empty(0, dtype)).dtype != dtype:
        raise UnsupportedValue(f"no array has the dtype {dtype}. Give it a size, and no shape.")
    return (empty,)


CODECS = {
    b"numpy.dtype": Codec(_split_dtype, lambda parts: expect(parts, np.ndarray)[0].dtype),
    b"numpy.ndarray": Codec(_split_objects, _rebuild_objects),
    b"numpy.structured": Codec(_split_structured, _rebuild_structured),
    b"numpy.recarray": Codec(
        _split_recarray, lambda parts: expect(parts, np.ndarray)[0].view(np.recarray)
    ),
    b"numpy.void": Codec(
        lambda scalar: (np.asarray(scalar),),
        lambda parts: expect(parts, np.ndarray)[0].reshape(())[()],
    ),
    b"numpy.str_": Codec(
        lambda text: (str.__str__(text),), lambda parts: np.str_(*expect(parts, str))
    ),
    b"numpy.bytes_": Codec(
        lambda data: (bytes.__bytes__(data),), lambda parts: np.bytes_(*expect(parts, bytes))
    ),
}

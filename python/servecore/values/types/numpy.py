"""The NumPy values that the extension does not read itself."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.values.codec import Children, Codec, UnsupportedValue

_NAMES: dict[type, bytes] = {
    np.ndarray: b"numpy.ndarray",
    np.str_: b"numpy.str_",
    np.bytes_: b"numpy.bytes_",
}


def name_for(value: object) -> bytes | None:
    return _NAMES.get(type(value))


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
    if not described:
        return np.fromiter(elements, dtype=object, count=len(elements))
    options = dict(zip(("coerce", "na_object"), described, strict=False))
    return np.array(elements, dtype=np.dtypes.StringDType(**options))


def _split_objects(array: NDArray[Any]) -> Children:
    elements = array.ravel().tolist()
    if array.dtype.kind == "O":
        for index, element in enumerate(elements):
            if not isinstance(element, str | bytes):
                position = ", ".join(map(str, np.unravel_index(index, array.shape)))
                raise UnsupportedValue(
                    f"an object array may hold only str and bytes, and [{position}] is "
                    f"{type(element).__name__}. Use a list."
                )
    return elements, array.shape, describe_elements(array.dtype)


def _rebuild_objects(children: Children) -> NDArray[Any]:
    elements, shape, described = children
    return array_of_objects(elements, described).reshape(shape)


CODECS = {
    b"numpy.ndarray": Codec(_split_objects, _rebuild_objects),
    b"numpy.str_": Codec(lambda text: (str.__str__(text),), lambda parts: np.str_(parts[0] + "")),
    b"numpy.bytes_": Codec(
        lambda data: (bytes.__bytes__(data),), lambda parts: np.bytes_(parts[0] + b"")
    ),
}

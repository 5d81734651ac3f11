"""The Open Inference Protocol's names for element types."""

from typing import Any

import numpy as np

from servecore.errors import InvalidRequest
from servecore.models.config.datatypes import DATA_TYPES, data_type_of, numpy_dtype
from servecore.serve.errors import brief


def protocol_name(data_type: str) -> str:
    """Return "FP32" for a config's "TYPE_FP32"."""
    return "BYTES" if data_type == "TYPE_STRING" else data_type.removeprefix("TYPE_")


_DATA_TYPES = {protocol_name(name): name for name in DATA_TYPES}
_protocol_names: dict[np.dtype[Any], str] = {}


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in _DATA_TYPES:
        raise InvalidRequest(f"its datatype {brief(name)} is none of {', '.join(_DATA_TYPES)}")
    return numpy_dtype(_DATA_TYPES[name])


def name_of(dtype: np.dtype[Any]) -> str | None:
    if name := _protocol_names.get(dtype):
        return name
    if data_type := data_type_of(dtype):
        if dtype.kind in "SU":  # not remembered, since each string width is another dtype
            return "BYTES"
        _protocol_names[dtype] = protocol_name(data_type)
    return _protocol_names.get(dtype)

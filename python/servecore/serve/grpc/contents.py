"""An input's typed contents, which a client may send in place of its raw bytes."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tritonclient.grpc import service_pb2

from servecore.errors import InvalidRequest
from servecore.serve.grpc import wire

# The field that each datatype uses. FP16 and BF16 have none.
_FIELDS = {
    "BOOL": "bool_contents",
    **dict.fromkeys(("INT8", "INT16", "INT32"), "int_contents"),
    **dict.fromkeys(("UINT8", "UINT16", "UINT32"), "uint_contents"),
    "INT64": "int64_contents",
    "UINT64": "uint64_contents",
    "FP32": "fp32_contents",
    "FP64": "fp64_contents",
    "BYTES": "bytes_contents",
}
_VARINT_FIELDS = {
    field.number
    for field in service_pb2.InferTensorContents.DESCRIPTOR.fields
    if field.name.startswith(("bool", "int", "uint"))
}
_FLOAT_FIELDS = {
    service_pb2.InferTensorContents.FP32_CONTENTS_FIELD_NUMBER,
    service_pb2.InferTensorContents.FP64_CONTENTS_FIELD_NUMBER,
}


def to_array(
    contents: list[memoryview], datatype: str, dtype: np.dtype[Any], shape: tuple[int, ...]
) -> NDArray[Any]:
    """Decodes a part at a time, so that other threads get the GIL and only the array is large."""
    if (name := _FIELDS.get(datatype)) is None:
        raise InvalidRequest(f"{datatype} must be sent in raw_input_contents")
    count, filled = math.prod(shape), 0
    array = np.empty(min(count, sum(map(len, contents))), dtype)  # an element takes a byte or more
    for part in (
        part for each in contents for part in wire.parts(each, _VARINT_FIELDS, _FLOAT_FIELDS)
    ):
        for field, items in wire.decode(service_pb2.InferTensorContents, part).ListFields():
            if field.name != name:
                raise InvalidRequest(f"{datatype} belongs in {name}, not in {field.name}")
            if filled + len(items) > count:
                raise InvalidRequest(
                    f"its shape {list(shape)} needs {count} elements, but its {name} has more"
                )
            array[filled : filled + len(items)] = _converted(items[:], datatype, dtype)
            filled += len(items)
    if filled < count:
        raise InvalidRequest(
            f"its shape {list(shape)} needs {count} elements, but its {name} has {filled}"
        )
    return array.reshape(shape)


def _converted(items: list[Any], datatype: str, dtype: np.dtype[Any]) -> NDArray[Any]:
    if dtype.kind in "iu" and dtype.itemsize < 4:  # narrower than its field
        limits = np.iinfo(dtype)
        if min(items) < limits.min or max(items) > limits.max:
            raise InvalidRequest(
                f"its data does not fit {datatype}: the range is {limits.min} to {limits.max}"
            )
    return np.fromiter(items, dtype, len(items))

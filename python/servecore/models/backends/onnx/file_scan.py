"""Reads two facts from an ONNX file that ONNX Runtime does not report.

The protobuf wire format is walked directly, which needs no `onnx` package and skips the weights.
"""

import dataclasses
import mmap
from collections.abc import Iterator
from pathlib import Path


@dataclasses.dataclass(frozen=True, slots=True)
class FileScan:
    # Inputs and outputs of rank 0. ONNX Runtime reports their shape, and an unknown rank, as [].
    scalars: set[str]
    weight_files: set[str]  # the files that hold the graph's external data


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def scan_file(path: Path) -> FileScan:
    try:
        with mapped(path) as data:
            return _scan(data)
    except (IndexError, ValueError):  # in ORT format, or damaged, which ONNX Runtime will report
        return FileScan(set(), set())


def _scan(data: mmap.mmap) -> FileScan:
    whole = slice(0, len(data))
    scalars = {
        data[name].decode()
        for field in (11, 12)
        for value in _find_fields(data, whole, 7, field)  # model.graph.input, then .output
        for shape in _find_fields(data, value, 2, 1, 2)  # .type.tensor_type.shape
        if shape.start == shape.stop
        for name in _find_fields(data, value, 1)
    }
    weight_files = {
        data[value].decode()
        for entry in _find_fields(data, whole, 7, 5, 13)  # model.graph.initializer.external_data
        for key in _find_fields(data, entry, 1)
        if data[key] == b"location"
        for value in _find_fields(data, entry, 2)
    }
    return FileScan(scalars, weight_files)


def _find_fields(data: mmap.mmap, message: slice, field: int, *deeper: int) -> Iterator[slice]:
    """Yield the byte range of each length-delimited value at a path of field numbers."""
    offset = message.start
    while offset < message.stop:
        tag, offset = _varint(data, offset)
        if tag < 8:
            raise ValueError("not a protocol buffer")
        if tag & 7 == 0:
            _, offset = _varint(data, offset)
        elif tag & 7 == 2:
            size, offset = _varint(data, offset)
            if tag >> 3 == field:
                value = slice(offset, offset + size)
                yield from _find_fields(data, value, *deeper) if deeper else [value]
            offset += size
        else:
            offset += 8 if tag & 7 == 1 else 4


def _varint(data: mmap.mmap, offset: int) -> tuple[int, int]:
    value = shift = 0
    while data[offset] & 0x80:
        value |= (data[offset] & 0x7F) << shift
        offset, shift = offset + 1, shift + 7
    return value | data[offset] << shift, offset + 1

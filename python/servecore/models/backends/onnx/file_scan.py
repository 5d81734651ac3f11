"""What ONNX Runtime does not tell about a file, read without the onnx package or the weights."""

import dataclasses
import mmap
from collections.abc import Iterator
from pathlib import Path


@dataclasses.dataclass(frozen=True, slots=True)
class Outline:
    scalars: set[str]  # ONNX Runtime reports [] for both a scalar and an unknown rank
    weight_files: set[str]  # the graph's external data


def mapped(path: Path) -> mmap.mmap:
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def read_outline(path: Path) -> Outline:
    try:
        with mapped(path) as data:
            return _outline(data)
    except (IndexError, ValueError):  # ONNX Runtime's own format, or damage that it will report
        return Outline(set(), set())


def _outline(data: mmap.mmap) -> Outline:
    whole = slice(0, len(data))
    scalars = {
        data[name].decode()
        for field in (11, 12)
        for value in _descend(data, whole, 7, field)  # model.graph.input, then .output
        for shape in _descend(data, value, 2, 1, 2)  # .type.tensor_type.shape
        if shape.start == shape.stop
        for name in _descend(data, value, 1)
    }
    weight_files = {
        data[value].decode()
        for entry in _descend(data, whole, 7, 5, 13)  # model.graph.initializer.external_data
        for key in _descend(data, entry, 1)
        if data[key] == b"location"
        for value in _descend(data, entry, 2)
    }
    return Outline(scalars, weight_files)


def _descend(data: mmap.mmap, message: slice, field: int, *deeper: int) -> Iterator[slice]:
    """Yield where each value lies, at a path of field numbers inside a protocol buffer."""
    at = message.start
    while at < message.stop:
        tag, at = _varint(data, at)
        if tag < 8:
            raise ValueError("not a protocol buffer")
        if tag & 7 == 0:
            _, at = _varint(data, at)
        elif tag & 7 == 2:
            size, at = _varint(data, at)
            if tag >> 3 == field:
                value = slice(at, at + size)
                yield from _descend(data, value, *deeper) if deeper else [value]
            at += size
        else:
            at += 8 if tag & 7 == 1 else 4


def _varint(data: mmap.mmap, at: int) -> tuple[int, int]:
    value = shift = 0
    while data[at] & 0x80:
        value |= (data[at] & 0x7F) << shift
        at, shift = at + 1, shift + 7
    return value | data[at] << shift, at + 1

"""Builds the inputs that a config's `model_warmup` describes."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.errors import InvalidConfig
from servecore.models.backends.base import Tensors
from servecore.models.config.datatypes import numpy_dtype
from servecore.models.config.types import Config
from servecore.models.files import confined


def warmup_inputs(sample: Config, location: Path, *, batched: bool) -> Tensors:
    batch_size = sample.get("batch_size", 1)
    if not batched and batch_size != 1:
        raise InvalidConfig(f"its batch_size is {batch_size}, but max_batch_size is 0")
    inputs = {}
    for name, entry in sample.get("inputs", {}).items():
        row = _one_row(name, entry, location)
        inputs[name] = np.repeat(row[np.newaxis], batch_size, axis=0) if batched else row
    return inputs


def _one_row(name: str, entry: Config, location: Path) -> NDArray[Any]:
    shape = tuple(map(int, entry.get("dims", [])))
    if "data_type" not in entry or min(shape, default=0) < 0:
        raise InvalidConfig(f"input {name!r} needs a data_type, and dims without -1")
    dtype = numpy_dtype(entry["data_type"])
    if "input_data_file" in entry:
        data = confined(location, f"warmup/{entry['input_data_file']}").read_bytes()
        elements = _strings(data) if dtype.hasobject else np.frombuffer(data, dtype)
        if len(elements) < math.prod(shape):
            raise InvalidConfig(f"{entry['input_data_file']} is too short for dims {list(shape)}")
        return elements[: math.prod(shape)].reshape(shape).copy()
    if "zero_data" not in entry and "random_data" not in entry:
        raise InvalidConfig(f"input {name!r} needs zero_data, random_data or input_data_file")
    if dtype.hasobject:
        return np.full(shape, b"", dtype)
    if "zero_data" in entry:
        return np.zeros(shape, dtype)
    # Integers are 0 or 1, which is a valid index into any embedding table.
    values = np.asarray(np.random.default_rng(0).random(shape))
    return np.asarray(values.round() if dtype.kind in "biu" else values).astype(dtype)


def _strings(data: bytes) -> NDArray[Any]:
    """Split data in which each string is preceded by its length, as a little-endian uint32."""
    strings, start = [], 0
    while start < len(data):
        end = start + 4 + int.from_bytes(data[start : start + 4], "little")
        if end > len(data):
            raise InvalidConfig("a file of strings ends in the middle of one")
        strings.append(data[start + 4 : end])
        start = end
    return np.fromiter(strings, dtype=object, count=len(strings))

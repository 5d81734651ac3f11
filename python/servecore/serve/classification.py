"""Triton's classification extension: an output's highest values, as "value:index:label".

It applies to an answer on its way out, so the cache holds the model's own tensors.
"""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.errors import InvalidRequest
from servecore.models import Outputs
from servecore.models.backends.device_tensors import host_copies
from servecore.serve.datatypes import name_of
from servecore.serve.errors import brief

_MAX_CLASSES = 1 << 20  # in one output, over all its rows


def class_count(output: str, parameter: object) -> int:
    """Check a requested output's `classification` parameter. 0 means that there is none."""
    if parameter is None or parameter is False:
        return 0
    if type(parameter) is not int or parameter < 0:
        raise InvalidRequest(
            f"the classification of output {brief(output)} must be a number of classes, "
            f"not {brief(parameter)}"
        )
    return parameter


def classify(outputs: Outputs, counts: Mapping[str, int]) -> Outputs:
    """Return a copy in which each output in `counts` is BYTES, with that many classes a row.

    The shape is [rows, count] if the model batches, and otherwise [count]. This sorts each row, so
    a large output belongs on a thread.
    """
    classified, labels = copy.copy(outputs), outputs.labels
    for name, count in counts.items():
        if count and name in outputs:
            array = host_copies({name: outputs[name]})[name]
            rows = array.shape[:1] if labels.batched else ()
            scores = array.reshape(*rows, math.prod(array.shape[len(rows) :]))
            classified[name] = _top(name, scores, count, labels.by_output.get(name, ()))
    return classified


def _top(name: str, scores: NDArray[Any], count: int, labels: Sequence[bytes]) -> NDArray[Any]:
    """Of equal values the lower index comes first, and NaN comes last."""
    if (datatype := name_of(scores.dtype)) in (None, "BOOL", "BYTES"):
        raise InvalidRequest(f"output {name!r} is {datatype}, but classification needs numbers")
    if scores[..., :count].size > _MAX_CLASSES:
        raise InvalidRequest(f"output {name!r} would have over {_MAX_CLASSES} classes in all")
    is_whole = scores.dtype.kind in "iu"
    if not is_whole and scores.itemsize < 4:
        scores = scores.astype(np.float32)
    indices = np.argsort(~scores if is_whole else -scores, kind="stable")[..., :count]
    values = np.take_along_axis(scores, indices, -1)
    form = b"%d:%d" if is_whole else b"%f:%d"

    def described(value: Any, index: Any) -> bytes:
        label = labels[index] if index < len(labels) else b""
        return form % (value, index) + (label and b":" + label)

    classes = map(described, values.flat, indices.flat)
    return np.fromiter(classes, object, indices.size).reshape(indices.shape)

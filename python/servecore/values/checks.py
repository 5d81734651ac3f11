"""Checks that the codecs of tables share: on values being split, and on untrusted children."""

from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.extras import imported
from servecore.values.codec import UnsupportedValue, qualified_name


def library(name: str) -> Any:
    """Return a module that the program has imported. Reading a value never imports one."""
    if not (module := imported(name)):
        raise LookupError(f"import {name} before reading one of its values")
    return module


def refuse_attributes(value: object, known: Collection[str] = ()) -> None:
    """Refuse a value with an instance attribute that its codec does not know."""
    for name in getattr(value, "__dict__", ()):
        if name not in known:
            raise UnsupportedValue(
                f"{qualified_name(type(value))} has the attribute {name!r}, which would be lost. "
                "Pass it separately, and delete it."
            )


def subclass_refusal(value: object, base: str) -> UnsupportedValue:
    return UnsupportedValue(
        f"{qualified_name(type(value))} is a subclass of {base}, and may have state of its own. "
        "Register it with register_node, with functions that keep that state."
    )


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def typed(child: Any, *classes: type) -> Any:
    """Return a child that must be an instance of one of these classes."""
    if not isinstance(child, classes):
        raise ValueError(f"expected {classes[0].__name__}, not {type(child).__name__}")
    return child


def vector(child: Any, kinds: str, length: int | None = None) -> NDArray[Any]:
    """Return a child that must be a one-dimensional array, with a dtype of one of these kinds."""
    if type(child) is not np.ndarray or child.ndim != 1 or child.dtype.kind not in kinds:
        raise ValueError(f"expected a one-dimensional array of kind {kinds!r}")
    require(length is None or len(child) == length, "an array has the wrong length")
    return child


def require_within(indices: NDArray[Any], start: int, stop: int) -> None:
    in_range = not indices.size or (start <= int(indices.min()) and int(indices.max()) < stop)
    require(in_range, "an index is out of range")

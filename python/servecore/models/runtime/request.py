"""The types of a request's arguments and of its result."""

from collections.abc import Iterable, Mapping
from typing import Any

from servecore.errors import InvalidRequest

Inputs = Mapping[str, Any]
Names = Iterable[str] | None
Parameters = Mapping[str, str | int | float | bool] | None
# The wanted outputs and the parameters, normalised so that equal requests get equal keys.
Options = tuple[tuple[str, ...], dict[str, Any]]

NO_OPTIONS: Options = ((), {})


class Outputs(dict[str, Any]):
    """A model's outputs by name, with attributes that describe how the request was answered."""

    __slots__ = ("cached", "insert_ns", "lookup_ns", "version")

    version: int
    cached: bool  # the model did not run for this request
    lookup_ns: int  # hashing and looking up; zero without a cache
    insert_ns: int  # storing the answer; zero if this request stored none


def options_from(outputs: Names, parameters: Parameters) -> Options:
    if isinstance(outputs, str) or not isinstance(outputs, Iterable | None):
        raise InvalidRequest(f"outputs must be a list of names, not {outputs!r}")
    names = list(outputs if outputs is not None else ())
    if not all(isinstance(name, str) for name in names):
        raise InvalidRequest(f"outputs must be a list of names, not {names!r}")
    if not isinstance(parameters, Mapping | None):
        raise InvalidRequest(f"parameters must be a dict, not {type(parameters).__name__}")
    for name, value in (parameters or {}).items():
        if type(name) is not str or type(value) not in (str, int, float, bool):
            raise InvalidRequest(
                f"parameter {name!r} must have a str for a name, and be a str, int, float or bool; "
                f"it is {type(value).__name__}"
            )
    if not names and not parameters:
        return NO_OPTIONS
    return tuple(dict.fromkeys(map(str, names))), dict(sorted((parameters or {}).items()))

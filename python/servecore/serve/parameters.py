"""Which of a request's parameters are the model's, and so are part of its cache key."""

from collections.abc import Mapping
from typing import Any

from servecore.errors import InvalidRequest

_SEQUENCE = ("sequence_id", "sequence_start", "sequence_end")
_RESERVED = {"binary_data_output", "priority", "timeout", *_SEQUENCE}


def model_parameters(parameters: Mapping[str, Any]) -> dict[str, Any] | None:
    for name in _SEQUENCE:
        if parameters.get(name):
            raise InvalidRequest(
                f"the parameter {name} is not supported: no model keeps a sequence"
            )
    return {name: value for name, value in parameters.items() if name not in _RESERVED} or None

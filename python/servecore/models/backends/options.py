"""Parses a backend's options, from the repository's settings and the model's `parameters`."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

from servecore.errors import InvalidConfig
from servecore.models.backends.base import InstanceSpec
from servecore.models.config import parameters

logger = logging.getLogger("servecore.models")

Parser = Callable[[str], Any]  # raises ValueError, whose message is the expected form


def parse_count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError("a whole number, 0 or more")
    return int(text)


def choice_parser(*values: str) -> Parser:
    """Return a parser that selects a value by its index, from "0", as Triton's options do."""

    def parse(text: str) -> str:
        if text not in map(str, range(len(values))):
            raise ValueError(" or ".join(f"{i} ({value})" for i, value in enumerate(values)))
        return values[int(text)]

    return parse


def check_settings(backend: str, spec: InstanceSpec, known: Mapping[str, Parser]) -> None:
    for key in spec.settings:
        if key not in known:
            hint = f"Its settings are: {', '.join(known)}" if known else "It has none"
            raise InvalidConfig(f"the {backend} backend has no setting {key!r}. {hint}")


def read_options(backend: str, spec: InstanceSpec, known: Mapping[str, Parser]) -> dict[str, Any]:
    """Return the options that are set. A model's parameter overrides the repository's setting."""
    check_settings(backend, spec, known)
    given = [("setting", key, value) for key, value in spec.settings.items()]
    for key, value in spec.config.get("parameters", {}).items():
        if key in known:
            given.append(("parameter", key, value.get("string_value", "")))
        elif key not in parameters.OURS:
            # Only warn: parameters are free-form, and this one may be meant for a client.
            logger.warning("%s: the %s backend ignores the parameter %r", spec.name, backend, key)
    options = {}
    for kind, key, value in given:
        try:
            options[key] = known[key](str(value))
        except ValueError as error:
            raise InvalidConfig(f"the {kind} {key!r} is {value!r}, but must be {error}") from None
    return options

"""Reads the fields of parsed JSON, keeping only a bounded part of any `Large` value."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from servecore.errors import InvalidRequest
from servecore.serve.errors import brief
from servecore.serve.http.json_reader import Large, parse
from servecore.serve.http.statuses import HttpError

MAX_TEXT = 1 << 22  # characters that are not a tensor's or a file's
_MAX_PARAMETERS = 1 << 14
_JSON_NAMES = {
    dict: "an object",
    list: "a list",
    str: "a string",
    bool: "a bool",
    int: "an integer",
}


def parse_object(text: bytes | bytearray | memoryview, names: Collection[str]) -> dict[str, Any]:
    if kind_of(parsed := parse(text)) is not dict:
        raise InvalidRequest(f"the body must be a JSON object, not {brief(parsed)}")
    return select(parsed, names)


def kind_of(value: Any) -> type:
    return value.kind if type(value) is Large else type(value)


def field(parent: dict[str, Any], name: str, kind: type, default: Any, where: str = "") -> Any:
    """Return a field of this type. A default of `...` makes it required.

    A list or an object may be a `Large`, for `items`, `select` or `parameters` to read.
    """
    value: Any = parent.get(name)
    if type(value) is kind:
        return value
    if value is None and default is not ...:
        return default
    if kind_of(value) is kind:
        return _text(value, f'"{name}"') if kind is str else value
    found = "it is missing" if value is None else f"it is {brief(value)}"
    raise InvalidRequest(f'"{name}"{where} must be {_JSON_NAMES[kind]}, but {found}')


def items(listed: list[Any] | Large) -> Iterable[Any]:
    return listed if isinstance(listed, list) else itertools.chain.from_iterable(listed.pieces())


def select(members: dict[str, Any] | Large, names: Collection[str]) -> dict[str, Any]:
    """Return a dict that has the object's members with these names, and perhaps others."""
    if isinstance(members, dict):
        return members
    return {name: piece[name] for piece in members.pieces() for name in names if name in piece}


def parameters(members: dict[str, Any] | Large, *, files: str | None = None) -> dict[str, Any]:
    """Return an object of scalars as a dict. Any list or object in a large one is left empty.

    The strings of names that start with `files` may be of any size, and are encoded as UTF-8.
    """
    if isinstance(members, dict) and files is None:
        return members
    kept, size = {}, 0
    for name, value in _members(members):
        name, kind = _text(name, "a parameter's name"), kind_of(value)
        if kind is str and files and name.startswith(files):
            value = _encoded(name, value)
        elif kind is str:
            size += len(value := _text(value, f"the parameter {brief(name)}"))
        kept[name] = kind() if kind in (list, dict) else value
        check_text(size := size + len(name), "the parameters")
        if len(kept) > _MAX_PARAMETERS:
            raise HttpError(413, f"a request may have {_MAX_PARAMETERS} parameters")
    return kept


def check_text(size: int, what: str) -> None:
    if size > MAX_TEXT:
        raise HttpError(413, f"{what} may have {MAX_TEXT} characters")


def _members(members: dict[str, Any] | Large) -> Iterator[tuple[Any, Any]]:
    for piece in [members] if isinstance(members, dict) else members.pieces():
        yield from piece.items()


def _text(value: str | Large, what: str) -> str:
    check_text(len(value), what)
    return value if isinstance(value, str) else "".join(value.pieces())


def _encoded(name: str, value: str | Large) -> bytes:
    try:
        return value.encode()
    except UnicodeEncodeError:
        raise InvalidRequest(f"the parameter {brief(name)} is not UTF-8") from None

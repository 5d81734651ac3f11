"""Separates a batch's output into its columns and its layout, the structure that holds them."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from servecore import _core
from servecore.cache.memoize.rows.columns import as_output_column, from_output_column
from servecore.values import nodes

_MAX_DEPTH = 16  # the encoded layout is twice as deep as the output, and the codec allows 64

Columns = list[tuple[str, Any]]
Convert = Callable[[str, Any], tuple[Any, Any] | None]
_only_column = itemgetter(0)


def flatten(output: object, convert: Convert = as_output_column) -> tuple[bytes, Columns]:
    """Return the encoded layout (empty for a lone tensor or list) and the named columns."""
    columns: Columns = []
    layout = _describe(output, "response", convert, columns, 0)
    if not columns:
        raise ValueError("the function must return an array, a tensor or a list of rows")
    plain = layout in (("column", "tensor"), ("column", "list"))
    return b"" if plain else _core.encode(layout), columns


def read_layout(encoded: bytes) -> Callable[[list[Any]], Any]:
    """Return the function that builds an output from its columns. Raises for an unknown class."""
    if not encoded:
        return _only_column
    build = _builder(_core.decode(encoded))
    return lambda columns: build(iter(columns))


def _describe(
    value: Any, path: str, convert: Convert, columns: Columns, depth: int
) -> tuple[Any, ...]:
    def inside(steps: list[str], children: Any) -> list[Any]:
        pairs = zip(steps, children, strict=True)
        return [_describe(child, path + step, convert, columns, depth + 1) for step, child in pairs]

    if depth > _MAX_DEPTH:
        raise ValueError(f"cannot cache {path}: it is nested more than {_MAX_DEPTH} levels deep")
    if value is None:
        return ("none",)
    if type(value) is tuple:
        return "tuple", inside([f"[{index}]" for index in range(len(value))], value)
    if type(value) is dict:
        steps = [f'["{name}"]' if isinstance(name, str) else f"[{name!r}]" for name in value]
        return "dict", inside(steps, value.values()), list(value)
    if column := convert(path, value):
        columns.append((path, column[1]))
        return "column", column[0]
    if isinstance(parts := nodes.split(value), str):
        raise TypeError(
            f"cannot split {path} into rows: {type(value).__name__} has no first axis. Return an "
            "array, a tensor or a list with an item for each row, or a tuple or dict of those."
        )
    name, children, fields = parts
    return "node", inside([f".{field}" for field in fields] or [""] * len(children), children), name


def _builder(layout: Any) -> Callable[[Iterator[Any]], Any]:
    if layout[0] == "none":
        return lambda columns: None
    if layout[0] == "column":
        return lambda columns: from_output_column(layout[1], next(columns))
    builders = [_builder(child) for child in layout[1]]

    def children(columns: Iterator[Any]) -> tuple[Any, ...]:
        return tuple([build(columns) for build in builders])

    if layout[0] == "dict":
        return lambda columns: dict(zip(layout[2], children(columns), strict=True))
    if layout[0] == "node":
        rebuild = nodes.resolve(layout[2]).rebuild
        return lambda columns: rebuild(children(columns))
    return children

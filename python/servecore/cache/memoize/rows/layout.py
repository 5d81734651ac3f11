"""Separates a batch's output into its columns and its layout, the structure that holds them."""

from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any

from servecore import _core
from servecore.cache.memoize.rows import containers
from servecore.cache.memoize.rows.columns import (
    Columns,
    as_column,
    as_output_column,
    from_output_column,
)
from servecore.cache.memoize.rows.containers import transformers
from servecore.cache.memoize.rows.index import keeps_index
from servecore.values import nodes
from servecore.values.codec import UnsupportedValue

_MAX_DEPTH = 16  # the encoded layout is twice as deep as the output, and the codec allows 64

Layout = tuple[Any, ...]
_only_column = itemgetter(0)


def flatten(output: object, index: Any = None, *, for_audit: bool = False) -> tuple[bytes, Columns]:
    """Return the encoded layout (empty for a lone tensor or list) and the named columns.

    `index` is the pandas index that the function was given. `for_audit` leaves out what may differ
    between two batches: the index, and the width of a string dtype.
    """
    splitter = _Splitter(index, for_audit)
    layout = splitter.describe(output, "response", 0)
    if not splitter.columns:
        raise ValueError("the function must return an array, a tensor or a list of rows")
    plain = layout in (("column", "tensor"), ("column", "list"))
    return b"" if plain else _core.encode(layout), splitter.columns


def read_layout(encoded: bytes, index: Any = None) -> Callable[[list[Any]], Any]:
    """Return the function that builds an output from its columns. Raises for an unknown class.

    `index` is the caller's pandas index.
    """
    if not encoded:
        return _only_column
    build = _builder(_core.decode(encoded), index)
    return lambda columns: build(iter(columns))


class _Splitter:
    def __init__(self, index: Any, for_audit: bool) -> None:
        self.columns: Columns = []
        self._index, self._for_audit = index, for_audit

    def describe(self, value: Any, path: str, depth: int) -> Layout:
        """Add the value's columns, and return its layout."""

        def inside(steps: list[str], children: Any) -> list[Layout]:
            pairs = zip(steps, children, strict=True)
            return [self.describe(child, path + step, depth + 1) for step, child in pairs]

        if depth > _MAX_DEPTH:
            raise ValueError(
                f"cannot cache {path}: it is nested more than {_MAX_DEPTH} levels deep"
            )
        if value is None:
            return ("none",)
        if type(value) is tuple:
            return "tuple", inside([f"[{index}]" for index in range(len(value))], value)
        if type(value) is dict:
            return "dict", inside(_subscripts(value), value.values()), list(value)
        if column := (as_column if self._for_audit else as_output_column)(path, value):
            self.columns.append((path, column[1]))
            return "column", column[0]
        try:
            if (template := transformers.template_of(value)) is not None:
                return "transformers", inside(_subscripts(value), value.values()), template
            if library := containers.library_of(value):
                return self._describe_container(library, value, path)
        except UnsupportedValue as refusal:
            raise TypeError(f"cannot cache {path}: {refusal}") from None
        if isinstance(parts := nodes.split_container(value), str):
            raise TypeError(
                f"cannot split {path} into rows: it is {type(value).__name__}. Return an array, a "
                "tensor, a frame, a series, a CSR matrix or a list with an item for each row, or a "
                "tuple or dict of those."
            )
        name, children, fields = parts
        steps = [f".{field}" for field in fields] or [""] * len(children)
        return "node", inside(steps, children), name

    def _describe_container(self, library: str, value: Any, path: str) -> Layout:
        kept = library == "pandas" and not self._for_audit and keeps_index(path, value, self._index)
        kind, columns = containers.file_for(library).split(path, value)
        self.columns += columns
        return "container", library, kind, len(columns), kept


def _subscripts(mapping: Any) -> list[str]:
    return [f'["{name}"]' if isinstance(name, str) else f"[{name!r}]" for name in mapping]


def _builder(layout: Any, index: Any) -> Callable[[Iterator[Any]], Any]:
    if layout[0] == "none":
        return lambda columns: None
    if layout[0] == "column":
        return lambda columns: from_output_column(layout[1], next(columns))
    if layout[0] == "container":
        return _container_builder(*layout[1:], index=index)
    builders = [_builder(child, index) for child in layout[1]]

    def children(columns: Iterator[Any]) -> tuple[Any, ...]:
        return tuple([build(columns) for build in builders])

    if layout[0] == "dict":
        return lambda columns: dict(zip(layout[2], children(columns), strict=True))
    if layout[0] == "transformers":
        return lambda columns: transformers.fill(layout[2], children(columns))
    if layout[0] == "node":
        rebuild = nodes.resolve(layout[2]).rebuild
        return lambda columns: rebuild(children(columns))
    return children


def _container_builder(*layout: Any, index: Any) -> Callable[[Iterator[Any]], Any]:
    library, kind, count, keeps_callers_index = layout
    rebuild = containers.file_for(library).rebuild
    containers.check_imported(library)

    def build(columns: Iterator[Any]) -> Any:
        value = rebuild(kind, [next(columns) for _ in range(count)])
        if keeps_callers_index:
            value.index = index.view()
        return value

    return build

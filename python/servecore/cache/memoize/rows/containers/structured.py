"""NumPy's structured arrays. Each field is a column, so padding between fields is never read."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from servecore.cache.memoize.rows.columns import (
    Columns,
    Convert,
    as_column,
    as_output_column,
    from_output_column,
)

row_count = len


def supports(value: Any) -> bool:
    return type(value) in (np.ndarray, np.recarray) and bool(value.dtype.names) and value.ndim > 0


def for_key(name: str, value: Any) -> tuple[Any, Columns]:
    return _split(name, value, as_column)


def take(value: Any, rows: list[int] | None) -> Any:
    return value if rows is None else value[rows]


def join(values: list[Any]) -> Any:
    return np.concatenate(values, dtype=values[0].dtype).view(type(values[0]))


def split(name: str, value: Any) -> tuple[Any, Columns]:
    return _split(name, value, as_output_column)


def rebuild(kind: Any, columns: list[Any]) -> Any:
    empty, is_recarray, kinds = kind
    array = np.zeros((len(columns[0]), *empty.shape[1:]), empty.dtype)
    for (_, field), field_kind, column in zip(_leaves("", array), kinds, columns, strict=True):
        field[...] = from_output_column(field_kind, column)
    return array.view(np.recarray) if is_recarray else array


def _split(name: str, value: Any, convert: Convert) -> tuple[Any, Columns]:
    is_recarray = type(value) is np.recarray
    array = value.view((np.void, value.dtype), np.ndarray) if is_recarray else value
    found: list[Any] = [
        (path, *(convert(path, field) or ())) for path, field in _leaves(name, array)
    ]
    kinds = [kind for _, kind, _ in found]
    return (array[:0], is_recarray, kinds), [(path, column) for path, _, column in found]


def _leaves(name: str, array: Any) -> Iterator[tuple[str, Any]]:
    """Yield a view of each field that has no fields of its own."""
    if array.dtype.names is None:
        yield name, array
    for field in array.dtype.names or ():
        yield from _leaves(f'{name}["{field}"]', array[field])

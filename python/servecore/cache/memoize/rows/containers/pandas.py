"""pandas' frames and series, without their index, which `rows/index.py` looks after."""

import sys
from typing import Any

import numpy as np

from servecore import _core
from servecore.cache.memoize.rows.columns import Columns, shape_column
from servecore.cache.memoize.rows.containers import pandas_arrays
from servecore.cache.memoize.rows.index import given_index

row_count = len


def supports(value: Any) -> bool:
    pd = sys.modules["pandas"]
    return type(value) in (pd.DataFrame, pd.Series)


def for_key(name: str, value: Any) -> tuple[Any, Columns]:
    sources: list[Any] = []
    columns: Columns = []
    dtypes = []
    for position, array in enumerate(_arrays(value)):
        dtype, items = pandas_arrays.for_key(array, sources)
        dtypes.append(dtype)
        if items is not None:
            columns.append((_path(name, value, position), items))
    view = _core.TableView(sources, len(value))
    labels = value.name if value.ndim == 1 else pandas_arrays.index_for_key(value.columns)
    return (value.ndim, labels, dtypes, view.schema(), *_settings(value)), [(name, view), *columns]


def take(value: Any, rows: list[int] | None) -> Any:
    taken = value.copy(deep=False) if rows is None else value.take(rows)
    taken.index = given_index(value.index, rows)
    return taken


def join(values: list[Any]) -> Any:
    joined = sys.modules["pandas"].concat(values, ignore_index=True)
    joined.index = given_index(joined.index, None)
    return joined


def split(name: str, value: Any) -> tuple[Any, Columns]:
    arrays = _arrays(value)
    labels = value.name if value.ndim == 1 else value.columns
    if len(arrays) > 1 and all(_is_like(array, arrays[0]) for array in arrays):
        return (2, labels, None, *_settings(value)), [(name, np.stack(arrays, axis=1))]
    columns, kinds = [shape_column(name, value.shape)], []
    for position, array in enumerate(arrays):
        kind, column = pandas_arrays.split(array)
        kinds.append(kind)
        columns.append((_path(name, value, position), column))
    return (value.ndim, labels, kinds, *_settings(value)), columns


def rebuild(kind: Any, columns: list[Any]) -> Any:
    pd = sys.modules["pandas"]
    ndim, labels, kinds, attrs, allows_duplicate_labels = kind
    if kinds is None:
        value = pd.DataFrame(columns[0], columns=labels, copy=False)
    else:
        arrays = [pandas_arrays.rebuild(*pair) for pair in zip(kinds, columns[1:], strict=True)]
        if ndim == 1:
            value = pd.Series(arrays[0], dtype=arrays[0].dtype, name=labels, copy=False)
        else:  # the public constructor would infer new dtypes for columns of objects
            index = pd.RangeIndex(len(columns[0]))
            value = pd.DataFrame._from_arrays(arrays, labels, index, verify_integrity=False)
    value.attrs = attrs
    value.flags.allows_duplicate_labels = allows_duplicate_labels
    return value


def _arrays(value: Any) -> list[Any]:
    """Each column's array. The public ways make a Series for each, which costs more than a hit."""
    return [value._values] if value.ndim == 1 else list(value._iter_column_arrays())


def _settings(value: Any) -> tuple[Any, ...]:
    return value.attrs, value.flags.allows_duplicate_labels


def _path(name: str, value: Any, position: int) -> str:
    return name if value.ndim == 1 else f'{name}["{value.columns[position]}"]'


def _is_like(array: Any, first: Any) -> bool:
    """Whether both are NumPy arrays of numbers, with one dtype."""
    return type(array) is np.ndarray and array.dtype.kind in "biufc" and array.dtype == first.dtype

"""SciPy's CSR matrices and arrays. A row is its stored entries, zeros included, in their order."""

import itertools
import sys
from typing import Any

import numpy as np

from servecore import _core
from servecore.cache.memoize.rows.columns import Columns, shape_column
from servecore.extras import imported


def supports(value: Any) -> bool:
    sparse = imported("scipy.sparse")
    return bool(sparse and type(value) in (sparse.csr_matrix, sparse.csr_array) and value.ndim == 2)


def row_count(value: Any) -> int:
    return int(value.shape[0])


def for_key(name: str, value: Any) -> tuple[Any, Columns]:
    offsets, indices, data = map(np.ascontiguousarray, (value.indptr, value.indices, value.data))
    view = _core.TableView([(offsets, indices), (offsets, data)], row_count(value))
    return _kind(value), [(name, view)]


def take(value: Any, rows: list[int] | None) -> Any:
    return value if rows is None else _with_index_dtype(value[rows], value.indices.dtype)


def join(values: list[Any]) -> Any:
    joined = sys.modules["scipy.sparse"].vstack(values, format="csr")
    return _with_index_dtype(type(values[0])(joined), values[0].indices.dtype)


def split(name: str, value: Any) -> tuple[Any, Columns]:
    bounds = list(itertools.pairwise(value.indptr.tolist()))
    return _kind(value), [
        shape_column(name, value.shape),
        (f"{name}.indices", [value.indices[begin:end] for begin, end in bounds]),
        (f"{name}.data", [value.data[begin:end] for begin, end in bounds]),
    ]


def rebuild(kind: Any, columns: list[Any]) -> Any:
    sparse = sys.modules["scipy.sparse"]
    is_matrix, width, index_dtype, _ = kind
    _, indices, data = columns
    offsets = np.cumsum([0, *map(len, data)])
    matrix = (sparse.csr_matrix if is_matrix else sparse.csr_array)(
        (np.concatenate(data), np.concatenate(indices), offsets), shape=(len(data), width)
    )
    return _with_index_dtype(matrix, index_dtype)


def _kind(value: Any) -> tuple[Any, ...]:
    is_matrix = type(value) is sys.modules["scipy.sparse"].csr_matrix
    return is_matrix, int(value.shape[1]), value.indices.dtype.str, value.data.dtype.str


def _with_index_dtype(matrix: Any, dtype: Any) -> Any:
    """Undo SciPy's choice of an index dtype, which depends on the rows."""
    if matrix.indptr[-1] <= np.iinfo(dtype).max:
        matrix.indices = matrix.indices.astype(dtype, copy=False)
        matrix.indptr = matrix.indptr.astype(dtype, copy=False)
    return matrix

"""SciPy's sparse matrices and arrays, in every format.

The stored entries are kept as they are: unsorted, duplicated or zero. SciPy's C++ does not check
indices, and its constructors check only some, so `rebuild` checks them all.
"""

import copy
import numbers
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.extras import imported
from servecore.values.checks import (
    library,
    refuse_attributes,
    require,
    require_within,
    subclass_refusal,
    typed,
    vector,
)
from servecore.values.codec import Children, Codec, UnsupportedValue

_COMPRESSED = ("data", "indices", "indptr", "has_sorted_indices", "has_canonical_format")
_ATTRIBUTES = {
    "csr": _COMPRESSED,
    "csc": _COMPRESSED,
    "bsr": _COMPRESSED,
    "coo": ("data", "coords", "has_canonical_format"),
    "dia": ("data", "offsets"),
    "lil": ("dtype", "rows", "data"),
    "dok": ("dtype", "_dict"),
}
_CLASSES = [f"{format}_{kind}" for format in _ATTRIBUTES for kind in ("array", "matrix")]
_COMMON = ("_shape", "maxprint", "_has_sorted_indices", "_has_canonical_format")


def name_for(value: object) -> bytes | None:
    sparse = imported("scipy.sparse")
    if not sparse or not sparse.issparse(value):
        return None
    name = type(value).__name__
    if name not in _CLASSES or type(value) is not getattr(sparse, name):
        raise subclass_refusal(value, "a SciPy sparse class")
    return b"scipy.sparse"


def _split(matrix: Any) -> Children:
    names = _ATTRIBUTES[matrix.format]
    refuse_attributes(matrix, (*names, *_COMMON))
    twin = copy.copy(matrix) if names is _COMPRESSED else matrix  # reading a flag caches it
    parts = [getattr(twin, name) for name in names]
    if names is _COMPRESSED:
        if not len(matrix.data) == len(matrix.indices) == matrix.indptr[-1]:
            raise UnsupportedValue("it has data past its last entry. Call its prune() first.")
        parts[3:] = map(bool, parts[3:])
    elif matrix.format == "lil":
        parts = [np.empty(0, matrix.dtype), matrix.rows.tolist(), matrix.data.tolist()]
    elif matrix.format == "dok":
        parts[0] = np.empty(0, matrix.dtype)
    return type(matrix).__name__, tuple(map(int, matrix.shape)), matrix.maxprint, parts


def _rebuild(children: Children) -> Any:
    name, shape, maxprint, parts = children
    require(typed(name, str) in _CLASSES, "unknown sparse class")
    require(all(0 <= typed(n, int) < 2**63 for n in typed(shape, tuple)), "invalid shape")
    data = typed(typed(parts, list)[0], np.ndarray)
    require(data.dtype.kind in "biufc", "sparse data must be numbers")
    build: Any = {"coo": _coo, "dia": _dia, "lil": _lil, "dok": _dok}.get(name[:3], _compressed)
    matrix = build(getattr(library("scipy.sparse"), name), shape, *parts)
    matrix.maxprint = typed(maxprint, int)
    return matrix


def _indices(child: Any, length: int, start: int, stop: int) -> NDArray[Any]:
    indices = vector(child, "i", length)
    require(indices.dtype in (np.int32, np.int64), "sparse indices must be int32 or int64")
    require_within(indices, start, stop)
    return indices


def _compressed(cls: Any, shape: Any, data: Any, indices: Any, indptr: Any, *flags: Any) -> Any:
    is_sorted, is_canonical = (typed(flag, bool) for flag in flags)
    major, minor = (1, *shape) if len(shape) == 1 else shape
    if cls.__name__.startswith("bsr"):
        _, height, width = data.shape
        require(height and width and not major % height + minor % width, "invalid block size")
        major, minor = major // height, minor // width
    else:
        vector(data, "biufc")
        major, minor = (minor, major) if cls.__name__.startswith("csc") else (major, minor)
    _indices(indices, len(data), 0, minor)
    _indices(indptr, major + 1, 0, len(data) + 1)
    spans_data = indptr[0] == 0 and indptr[-1] == len(data)
    require(spans_data and (indptr[:-1] <= indptr[1:]).all(), "invalid indptr")
    matrix = cls((data, indices, indptr), shape=shape)
    # The flags may be stale: scikit-learn's vectorizers reorder the indices of a sorted matrix.
    # That is kept, but solvers must be able to rely on there being no duplicates.
    if is_canonical and not matrix.has_canonical_format:
        merged = matrix.copy()
        merged.sum_duplicates()
        require(len(merged.indices) == len(indices), "a canonical matrix has duplicates")
    matrix.indices, matrix.indptr = indices, indptr  # the constructor chooses its own index dtype
    matrix.has_canonical_format, matrix.has_sorted_indices = is_canonical, is_sorted
    return matrix


def _coo(cls: Any, shape: Any, data: Any, coords: Any, is_canonical: Any) -> Any:
    axes = zip(typed(coords, tuple), shape, strict=True)
    coords = tuple(_indices(axis, len(vector(data, "biufc")), 0, extent) for axis, extent in axes)
    matrix = cls((data, coords), shape=shape)
    matrix.coords, matrix.has_canonical_format = coords, typed(is_canonical, bool, np.bool_)
    return matrix


def _dia(cls: Any, shape: Any, data: Any, offsets: Any) -> Any:
    require(data.ndim == 2, "diagonals must have two dimensions")
    # SciPy adds an offset to an extent, in the offsets' dtype.
    limit = np.iinfo(vector(offsets, "i").dtype).max - max(*shape, data.shape[1])
    matrix = cls((data, _indices(offsets, len(data), -limit, limit)), shape=shape)
    matrix.offsets = offsets
    return matrix


def _require_entry(position: Any, shape: Any, value: Any) -> None:
    for index, extent in zip(position, shape, strict=True):
        require(0 <= typed(index, int, np.integer) < extent, "an index is out of range")
    is_scalar = type(value) is np.ndarray and not value.ndim and value.dtype.kind in "biufc"
    require(is_scalar or isinstance(value, numbers.Number | np.bool_), "an entry is not a number")


def _lil(cls: Any, shape: Any, empty: Any, rows: Any, data: Any) -> Any:
    require(len(typed(rows, list)) == len(typed(data, list)) == shape[0], "wrong number of rows")
    matrix = cls(shape, dtype=empty.dtype)
    for row, (columns, values) in enumerate(zip(rows, data, strict=True)):
        for column, value in zip(typed(columns, list), typed(values, list), strict=True):
            _require_entry((row, column), shape, value)
        matrix.rows[row], matrix.data[row] = columns, values
    return matrix


def _dok(cls: Any, shape: Any, empty: Any, entries: Any) -> Any:
    for key, value in typed(entries, dict).items():
        _require_entry((key,) if len(shape) == 1 else typed(key, tuple), shape, value)
    matrix = cls(shape, dtype=empty.dtype)
    matrix._dict.update(entries)
    return matrix


CODECS = {b"scipy.sparse": Codec(_split, _rebuild, ("__class__", "shape", "maxprint", "data"))}

"""The array behind one pandas column. pyarrow is used only for an array that is backed by it."""

import sys
from typing import Any

import numpy as np

from servecore import _core
from servecore.cache.memoize.rows.containers import pyarrow
from servecore.extras import package_of
from servecore.values.codec import UnsupportedValue

_MASKED = ("IntegerArray", "FloatingArray", "BooleanArray")
_TEMPORAL = ("DatetimeArray", "TimedeltaArray", "PeriodArray")
_STRINGS = ("StringArray", "ArrowStringArray")
_SUPPORTED = {"Categorical", "ArrowExtensionArray", *_MASKED, *_TEMPORAL, *_STRINGS}


def for_key(array: Any, sources: list[Any]) -> tuple[Any, list[Any] | None]:
    """Add the array to a TableView's sources. Return its dtype as a tree, and any Python values."""
    cls, dtype = _class_of(array), array.dtype
    if cls == "ndarray":
        if dtype.kind == "O":
            return "object", array.tolist()
        sources.append(array)
        return dtype.str, None
    if cls == "Categorical":
        sources.append(array.codes)
        return (cls, array.codes.itemsize, dtype.ordered, index_for_key(dtype.categories)), None
    if cls == "ArrowExtensionArray":
        sources.append(array.__arrow_array__())
        return cls, None
    if cls == "ArrowStringArray":
        sources.append(array.__arrow_array__())
        return (cls, dtype.name), None
    if cls == "StringArray":
        return (cls, dtype.name), _strings(array)
    if cls in _MASKED:
        sources += _values_and_mask(array)
        return (cls, dtype.name), None
    sources.append(array.asi8)
    return (cls, dtype.str if isinstance(dtype, np.dtype) else dtype), None


def index_for_key(index: Any) -> Any:
    """Return a tree for column labels or categories, which is quicker to hash than the index."""
    if type(index) is not sys.modules["pandas"].Index:
        return index
    sources: list[Any] = []
    dtype, items = for_key(index._values, sources)
    return index.name, dtype, _core.TableView(sources, len(index)).contents() if sources else items


def split(array: Any) -> tuple[Any, Any]:
    """Return an array's kind, and a column that can be stored."""
    cls, dtype = _class_of(array), array.dtype
    if isinstance(dtype, np.dtype):
        return None, array.tolist() if dtype.kind == "O" else np.asarray(array)
    if cls == "ArrowExtensionArray":
        dictionary, items = pyarrow.to_list(array.__arrow_array__())
        return (cls, dtype, dictionary), items
    if cls in _STRINGS:
        return (cls, dtype), _strings(array)
    if cls in _MASKED:
        values, mask = _values_and_mask(array)
        return (cls, dtype), np.stack([values, mask.astype(values.dtype)], axis=1)
    return (cls, dtype), array.codes if cls == "Categorical" else array.asi8


def rebuild(kind: Any, column: Any) -> Any:
    pd = sys.modules["pandas"]
    if kind is None:
        if type(column) is list:
            return np.fromiter(column, object, len(column))
        return pd.array(column, column.dtype) if column.dtype.kind in "mM" else column
    cls, dtype, *dictionary = kind
    if cls == "ArrowExtensionArray":
        array = pyarrow.from_list(dtype.pyarrow_dtype, dictionary[0], column)
        return pd.arrays.ArrowExtensionArray(array)
    if cls in _STRINGS:
        return pd.array(column, dtype)
    if cls in _MASKED:
        return dtype.construct_array_type()(column[:, 0].copy(), column[:, 1].astype(bool))
    if cls == "Categorical":
        return pd.Categorical.from_codes(column, dtype=dtype)
    if cls == "PeriodArray":
        return pd.arrays.PeriodArray(column, dtype=dtype)
    in_utc = pd.array(column.view(f"M8[{dtype.unit}]")).tz_localize("UTC")
    return in_utc.tz_convert(dtype.tz)


def _class_of(array: Any) -> str:
    cls = type(array)
    if cls is np.ndarray:
        if array.dtype.kind in "biufcmMSO" and array.dtype.metadata is None:
            return "ndarray"
    elif cls.__name__ in _SUPPORTED and package_of(cls) == "pandas":
        return cls.__name__
    raise UnsupportedValue(f"a column of dtype {array.dtype} cannot be split into rows.")


def _strings(array: Any) -> list[Any]:
    strings: list[Any] = array.to_numpy(object, na_value=None).tolist()
    return strings


def _values_and_mask(array: Any) -> list[Any]:
    """The values, with zeros in place of whatever lies under the nulls, and the mask of nulls."""
    values, mask = array._data.copy(), array._mask
    values[mask] = 0
    return [values, mask]

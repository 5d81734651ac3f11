"""pandas' extension arrays and their dtypes. `pandas.py` has the rest of pandas."""

import contextlib
import datetime
from typing import Any

import numpy as np

from servecore.values.checks import library, require, require_within, typed, vector
from servecore.values.codec import Children, Codec, UnsupportedValue

_MASKED_ARRAYS = {"b": "BooleanArray", "i": "IntegerArray", "u": "IntegerArray"}
_MASKED_DTYPES = (
    *(f"{sign}Int{bits}Dtype" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    *("Float32Dtype", "Float64Dtype", "BooleanDtype"),
)


def pandas() -> Any:
    return library("pandas")


def values_of(holder: Any) -> Any:
    """Return the NumPy array or the extension array that a Series or an Index holds."""
    array = holder.array
    return np.asarray(array) if type(array) is pandas().arrays.NumpyExtensionArray else array


def checked_values(child: Any, length: int | None = None) -> Any:
    """Return a child that must be what `values_of` returns."""
    pd = pandas()
    if not isinstance(child, pd.api.extensions.ExtensionArray):
        return vector(child, "biufcOSU", length)
    require(type(child) is not pd.arrays.NumpyExtensionArray, "expected a NumPy array")
    require(length is None or len(child) == length, "an array has the wrong length")
    return child


def split_labels(index: Any) -> Children:
    """Split categories, or a level of a MultiIndex. pandas expands those to check or hash them.

    A RangeIndex comes with a byte for each label, so that a short input cannot name a huge one.
    """
    return index, bytes(len(index) if isinstance(index, pandas().RangeIndex) else 0)


def rebuild_labels(child: Any) -> Any:
    pd, (index, padding) = pandas(), typed(child, tuple)
    needed = len(index) if isinstance(typed(index, pd.Index), pd.RangeIndex) else 0
    require(len(typed(padding, bytes)) == needed, "a range of labels is too long")
    return index


def _split_categorical_dtype(dtype: Any) -> Children:
    return None if dtype.categories is None else split_labels(dtype.categories), dtype.ordered


def _rebuild_categorical_dtype(children: Children) -> Any:
    labels, ordered = children
    return pandas().CategoricalDtype(None if labels is None else rebuild_labels(labels), ordered)


def _rebuild_string_dtype(children: Children) -> Any:
    pd, (storage, uses_na) = pandas(), children
    return pd.StringDtype(typed(storage, str), *([] if typed(uses_na, bool) else [np.nan]))


def _portable(dtype: Any) -> Any:
    """Return an extension dtype or None as it is, and a NumPy dtype as an empty array."""
    return np.empty(0, dtype) if isinstance(dtype, np.dtype) else dtype


def _rebuild_interval_dtype(children: Children) -> Any:
    pd, (subtype, closed) = pandas(), children
    if not isinstance(subtype, pd.api.extensions.ExtensionDtype | None):
        subtype = vector(subtype, "biufcmM").dtype
    return pd.IntervalDtype(subtype, closed)


def _rebuild_masked_dtype(children: Children) -> Any:
    (name,) = children
    require(typed(name, str) in _MASKED_DTYPES, "unknown nullable dtype")
    return getattr(pandas(), name)()


def _split_masked(array: Any) -> Children:
    dtype = array.dtype.numpy_dtype
    return array.to_numpy(dtype, na_value=dtype.type(0)), array.isna()


def _rebuild_masked(children: Children) -> Any:
    values, mask = children
    cls = _MASKED_ARRAYS.get(vector(values, "biuf").dtype.kind, "FloatingArray")
    require(values.dtype.isnative and values.itemsize <= 8, "no nullable dtype has these values")
    return getattr(pandas().arrays, cls)(values, vector(mask, "b", len(values)))


def _rebuild_categorical(children: Children) -> Any:
    pd, (codes, dtype) = pandas(), children
    require_within(vector(codes, "i"), -1, len(typed(dtype, pd.CategoricalDtype).categories))
    return pd.Categorical.from_codes(codes, dtype=dtype)


def _split_times(array: Any) -> Children:
    if array.ndim != 1:
        raise UnsupportedValue("a pandas array must have one dimension.")
    return array.asi8.view(f"{array.dtype.kind}8[{array.unit}]"), getattr(array, "tz", None)


def in_zone(utc: Any, zone: Any) -> Any:
    """Return naive UTC times in an untrusted zone. pandas would open a file that a str names."""
    return utc if zone is None else utc.tz_localize("UTC").tz_convert(typed(zone, datetime.tzinfo))


def _rebuild_times(children: Children) -> Any:
    values, zone = children
    array = pandas().array(vector(values, "mM"), copy=False)
    require(array.dtype == values.dtype, "pandas has no such unit of time")
    return in_zone(array, zone)


def _rebuild_periods(children: Children) -> Any:
    pd, (ordinals, dtype) = pandas(), children
    return pd.arrays.PeriodArray(vector(ordinals, "i"), dtype=typed(dtype, pd.PeriodDtype))


def _rebuild_intervals(children: Children) -> Any:
    pd, (left, right, dtype) = pandas(), children
    for side in left, right:
        if not isinstance(side, pd.arrays.DatetimeArray | pd.arrays.TimedeltaArray):
            vector(side, "iuf")
    closed = typed(dtype, pd.IntervalDtype).closed
    return pd.arrays.IntervalArray.from_arrays(left, right, closed, dtype=dtype)


def _split_sparse(array: Any) -> Children:
    positions = array.sp_index.to_int_index().indices
    return array.sp_values, positions, len(array), array.kind, array.dtype


def _rebuild_sparse(children: Children) -> Any:
    pd, (values, positions, length, kind, dtype) = pandas(), children
    require(vector(values, "biufcmMO").dtype == typed(dtype, pd.SparseDtype).subtype, "wrong dtype")
    require(0 <= typed(length, int) < 2**31, "a sparse array is too long")
    require_within(vector(positions, "i", len(values)), 0, length)
    index = library("pandas._libs.sparse").IntIndex(length, positions)  # checks their order
    index = index.to_block_index() if typed(kind, str) == "block" else index
    return pd.arrays.SparseArray._simple_new(values, index, dtype)  # no public way takes an index


def _rebuild_strings(children: Children) -> Any:
    pd, (strings, dtype) = pandas(), children
    require(typed(dtype, pd.StringDtype).storage == "python", "wrong storage")
    require(all(isinstance(text, str | None) for text in typed(strings, list)), "expected strings")
    return pd.array(np.array(strings, dtype=object), dtype=dtype)


def _split_arrow(array: Any) -> Children:
    """pandas hides the chunks and their name. Joining dictionaries would reorder them."""
    pa, chunked = library("pyarrow"), array.__arrow_array__()
    chunks = chunked.chunks
    if len(chunks) != 1 and "dictionary<" not in str(chunked.type):
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):  # over 2 GiB, say
            chunks = [pa.concat_arrays(chunks or [pa.nulls(0, chunked.type)])]
    dtype = array.dtype if isinstance(array.dtype, pandas().StringDtype) else None
    return pa.chunked_array(chunks, chunked.type), dtype


def _rebuild_arrow(children: Children) -> Any:
    pd, pa, (chunked, dtype) = pandas(), library("pyarrow"), children
    typed(chunked, pa.ChunkedArray)
    if dtype is None:
        return pd.arrays.ArrowExtensionArray(chunked)
    require(typed(dtype, pd.StringDtype).storage == "pyarrow", "wrong storage")
    require(chunked.type in (pa.string(), pa.large_string()), "expected strings")
    return dtype.__from_arrow__(chunked)


CODECS = {
    b"pandas.CategoricalDtype": Codec(_split_categorical_dtype, _rebuild_categorical_dtype),
    b"pandas.StringDtype": Codec(
        lambda dtype: (dtype.storage, dtype.na_value is pandas().NA), _rebuild_string_dtype
    ),
    b"pandas.DatetimeTZDtype": Codec(
        lambda dtype: (dtype.unit, dtype.tz),
        lambda parts: pandas().DatetimeTZDtype(
            typed(parts[0], str), typed(parts[1], datetime.tzinfo)
        ),
    ),
    b"pandas.PeriodDtype": Codec(
        lambda dtype: (dtype.freq,),
        lambda parts: pandas().PeriodDtype(typed(parts[0], pandas().offsets.BaseOffset)),
    ),
    b"pandas.IntervalDtype": Codec(
        lambda dtype: (_portable(dtype.subtype), dtype.closed), _rebuild_interval_dtype
    ),
    b"pandas.SparseDtype": Codec(
        lambda dtype: (_portable(dtype.subtype), dtype.fill_value),
        lambda parts: pandas().SparseDtype(vector(parts[0], "biufcmMO").dtype, parts[1]),
    ),
    b"pandas.ArrowDtype": Codec(
        lambda dtype: (dtype.pyarrow_dtype,), lambda parts: pandas().ArrowDtype(parts[0])
    ),
    b"pandas.MaskedDtype": Codec(lambda dtype: (type(dtype).__name__,), _rebuild_masked_dtype),
    b"pandas.MaskedArray": Codec(_split_masked, _rebuild_masked),
    b"pandas.Categorical": Codec(
        lambda array: (array.codes, array.dtype), _rebuild_categorical, ("codes", "dtype")
    ),
    b"pandas.TimeArray": Codec(_split_times, _rebuild_times, ("values", "tz")),
    b"pandas.PeriodArray": Codec(lambda array: (array.asi8, array.dtype), _rebuild_periods),
    b"pandas.IntervalArray": Codec(
        lambda array: (values_of(array.left), values_of(array.right), array.dtype),
        _rebuild_intervals,
    ),
    b"pandas.SparseArray": Codec(_split_sparse, _rebuild_sparse),
    b"pandas.StringArray": Codec(
        lambda array: (array.to_numpy(object, na_value=None).tolist(), array.dtype),
        _rebuild_strings,
    ),
    b"pandas.ArrowArray": Codec(_split_arrow, _rebuild_arrow),
    b"pandas.NumpyExtensionArray": Codec(
        lambda array: (np.asarray(array),),
        lambda parts: pandas().arrays.NumpyExtensionArray(vector(parts[0], "biufcmMOSU")),
    ),
}

# The classes that share a codec. Every other codec has the name of its class.
SHARED_CODECS = {
    **dict.fromkeys(_MASKED_DTYPES, "MaskedDtype"),
    **dict.fromkeys(("BooleanArray", "IntegerArray", "FloatingArray"), "MaskedArray"),
    **dict.fromkeys(("DatetimeArray", "TimedeltaArray"), "TimeArray"),
    **dict.fromkeys(("ArrowExtensionArray", "ArrowStringArray"), "ArrowArray"),
}

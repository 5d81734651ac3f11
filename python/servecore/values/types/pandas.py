"""pandas' frames, series, indexes, scalars and date offsets. `pandas_arrays.py` has their columns.

A frame is stored column by column, so its layout in blocks is no part of its encoding.
"""

import functools
from typing import Any

import numpy as np

from servecore.extras import imported
from servecore.values.checks import (
    refuse_attributes,
    require,
    require_within,
    subclass_refusal,
    typed,
    vector,
)
from servecore.values.codec import Children, Codec, UnsupportedValue
from servecore.values.types import pandas_arrays
from servecore.values.types.pandas_arrays import (
    checked_values,
    in_zone,
    pandas,
    rebuild_labels,
    split_labels,
    values_of,
)

_INDEXES = ("CategoricalIndex", "DatetimeIndex", "TimedeltaIndex", "PeriodIndex", "IntervalIndex")
# The instance attributes whose contents are stored, or are caches.
_FRAME_STATE = {
    *("_mgr", "_attrs", "_flags", "_name", "_is_copy", "_item_cache", "_cacher"),
    *("_typ", "_metadata"),  # unpickling copies these from the class
}
_INDEX_STATE = {
    *("_data", "_range", "_name", "_freq", "_levels", "_codes", "_names", "sortorder"),
    *("_cache", "_id", "_references", "_no_setting_name", "str"),
}


def name_for(value: object) -> bytes | None:
    if not imported("pandas"):
        return None
    names = _names()
    for base in type(value).__mro__:
        if base in names:
            if base is not type(value):
                raise subclass_refusal(value, f"pandas' {base.__name__}")
            return names[base]
    return None


@functools.cache
def _names() -> dict[type, bytes]:
    pd = pandas()
    shared = pandas_arrays.SHARED_CODECS | dict.fromkeys(_INDEXES, "Index")
    classes = vars(pd) | vars(pd.arrays) | {"NAType": type(pd.NA), "NaTType": type(pd.NaT)}
    names = {
        cls: f"pandas.{shared.get(name, name)}".encode()
        for name, cls in classes.items()
        if isinstance(cls, type)
    }
    names |= dict.fromkeys(_offset_classes().values(), b"pandas.DateOffset")
    return {cls: name for cls, name in names.items() if name in CODECS}


@functools.cache
def _offset_classes() -> dict[str, type]:
    offsets = pandas().offsets
    classes = [cls for cls in vars(offsets).values() if isinstance(cls, type)]
    concrete = set(classes) - {offsets.BaseOffset, offsets.Tick}
    return {cls.__name__: cls for cls in concrete if issubclass(cls, offsets.BaseOffset)}


def _settings(table: Any) -> Children:
    if not vars(table).keys() <= _FRAME_STATE:
        refuse_attributes(table, _FRAME_STATE | table._accessors)
    return table.attrs, table.flags.allows_duplicate_labels


def _with_settings(table: Any, attrs: Any, allows_duplicate_labels: Any) -> Any:
    table.attrs = typed(attrs, dict)
    table.flags.allows_duplicate_labels = typed(allows_duplicate_labels, bool)
    return table


def _split_frame(frame: Any) -> Children:
    # The public ways to read or build a frame make a Series for each column, which is slow.
    return frame.columns, frame.index, list(frame._iter_column_arrays()), *_settings(frame)


def _rebuild_frame(children: Children) -> Any:
    pd, (columns, index, arrays, *settings) = pandas(), children
    rows = len(typed(index, pd.Index))
    arrays = [checked_values(array, rows) for array in typed(arrays, list)]
    require(len(typed(columns, pd.Index)) == len(arrays), "a frame has the wrong number of columns")
    frame = pd.DataFrame._from_arrays(arrays, columns, index, verify_integrity=False)
    return _with_settings(frame, *settings)


def _rebuild_series(children: Children) -> Any:
    pd, (name, index, values, *settings) = pandas(), children
    values = checked_values(values, len(typed(index, pd.Index)))
    return _with_settings(pd.Series(values, index, values.dtype, name, copy=False), *settings)


def _is_dense(values: Any) -> bool:
    """Whether pandas, which expands an index to search it, would need memory only in proportion."""
    pd = pandas()
    if not isinstance(values.dtype, pd.ArrowDtype):
        return not isinstance(values.dtype, pd.SparseDtype)
    kind = values.dtype.pyarrow_dtype
    is_flat = not (kind.num_fields or hasattr(kind, "index_type") or hasattr(kind, "storage_type"))
    return is_flat and values.nbytes * 8 >= len(values)


def _split_index(index: Any) -> Children:
    refuse_attributes(index, _INDEX_STATE)
    pd, values = pandas(), values_of(index)
    if not _is_dense(values):
        raise UnsupportedValue(
            f"an index of dtype {index.dtype} is not supported. Make it a column with reset_index."
        )
    freq = index.freq if isinstance(index, pd.DatetimeIndex | pd.TimedeltaIndex) else None
    return type(index).__name__, values, index.name, freq


def _rebuild_index(children: Children) -> Any:
    pd, (cls, values, name, freq) = pandas(), children
    require(_is_dense(checked_values(values)), "an index cannot have this dtype")
    index = pd.Index(values, dtype=values.dtype, name=name, copy=False, tupleize_cols=False)
    require(type(index).__name__ == typed(cls, str), "an index has the wrong dtype for its class")
    if freq is not None:
        typed(index, pd.DatetimeIndex, pd.TimedeltaIndex).freq = typed(freq, pd.offsets.BaseOffset)
    return index


def _split_range_index(index: Any) -> Children:
    refuse_attributes(index, _INDEX_STATE)
    return index.start, index.stop, index.step, index.name


def _rebuild_range_index(children: Children) -> Any:
    start, stop, step, name = children
    return pandas().RangeIndex.from_range(range(start, stop, step), name=name)


def _split_multi_index(index: Any) -> Children:
    refuse_attributes(index, _INDEX_STATE)
    levels = [split_labels(level) for level in index.levels]
    return levels, list(index.codes), list(index.names), index.sortorder


def _rebuild_multi_index(children: Children) -> Any:
    labels, codes, names, sortorder = children
    levels = [rebuild_labels(level) for level in typed(labels, list)]
    for level, level_codes in zip(levels, typed(codes, list), strict=True):
        require_within(vector(level_codes, "i", len(codes[0])), -1, len(level))
        require(level.nlevels == 1 and level.is_unique, "a level has duplicates")
    # pandas' own check would also rewrite the codes of a level that has NaN among its labels.
    return pandas().MultiIndex(
        levels, codes, typed(sortorder, int, type(None)), typed(names, list), verify_integrity=False
    )


def _split_timestamp(time: Any) -> Children:
    refuse_attributes(time)
    return time.asm8, time.tz, time.fold


def _rebuild_timestamp(children: Children) -> Any:
    utc, zone, fold = children
    time = in_zone(pandas().Timestamp(typed(utc, np.datetime64)), zone)
    return time if time.fold == fold else time.replace(fold=fold)


def _split_offset(offset: Any) -> Children:
    options = dict(sorted(offset.kwds.items()))
    if (calendar := options.get("calendar")) is not None:
        options["calendar"] = calendar.weekmask, calendar.holidays
    return type(offset).__name__, offset.n, offset.normalize, options


def _rebuild_offset(children: Children) -> Any:
    name, count, normalize, options = children
    if typed(options, dict).get("calendar") is not None:
        weekmask, holidays = options["calendar"]
        options["calendar"] = np.busdaycalendar(vector(weekmask, "b", 7), vector(holidays, "M"))
    return _offset_classes()[name](typed(count, int), typed(normalize, bool), **options)


def _rebuild_period(children: Children) -> Any:
    pd, (ordinal, freq) = pandas(), children
    return pd.Period(ordinal=typed(ordinal, int), freq=typed(freq, pd.offsets.BaseOffset))


CODECS = pandas_arrays.CODECS | {
    b"pandas.DataFrame": Codec(
        _split_frame, _rebuild_frame, ("columns", "index", "arrays", "attrs", "flags")
    ),
    b"pandas.Series": Codec(
        lambda series: (series.name, series.index, values_of(series), *_settings(series)),
        _rebuild_series,
        ("name", "index", "array", "attrs", "flags"),
    ),
    b"pandas.Index": Codec(_split_index, _rebuild_index, ("__class__", "array", "name", "freq")),
    b"pandas.RangeIndex": Codec(_split_range_index, _rebuild_range_index),
    b"pandas.MultiIndex": Codec(
        _split_multi_index, _rebuild_multi_index, ("levels", "codes", "names", "sortorder")
    ),
    b"pandas.Timestamp": Codec(_split_timestamp, _rebuild_timestamp, ("asm8", "tz", "fold")),
    b"pandas.Timedelta": Codec(
        lambda span: (span.asm8,), lambda parts: pandas().Timedelta(typed(parts[0], np.timedelta64))
    ),
    b"pandas.Period": Codec(lambda period: (period.ordinal, period.freq), _rebuild_period),
    b"pandas.Interval": Codec(
        lambda interval: (interval.left, interval.right, interval.closed),
        lambda parts: pandas().Interval(*parts),
    ),
    b"pandas.DateOffset": Codec(_split_offset, _rebuild_offset),
    b"pandas.NAType": Codec(lambda _: (), lambda _: pandas().NA),
    b"pandas.NaTType": Codec(lambda _: (), lambda _: pandas().NaT),
}

"""polars' frames, series, dtypes and schemas, without pyarrow.

A series is stored as its dtype and its layout, `(validity, values)`, and rebuilt by polars' checked
operations. Its IPC format is not used, because the reader trusts its input. A layout has a byte or
more for every row at every level, which bounds what rebuilding it can allocate.
"""

import functools
from collections.abc import Callable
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

_NUMBERS = (
    *(f"{sign}Int{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
    *("Float16", "Float32", "Float64", "Boolean"),
)
_TIMES = ("Date", "Time", "Datetime", "Duration")
# Each supported dtype, and the attributes that are its constructor's arguments.
_DTYPES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys((*_NUMBERS, "Int128", "UInt128", "Date", "Time", "String", "Binary"), ()),
    "Null": (),
    "Datetime": ("time_unit", "time_zone"),
    "Duration": ("time_unit",),
    "Decimal": ("precision", "scale"),
    "Categorical": ("categories",),
    "Enum": ("categories",),
    "List": ("inner",),
    "Array": ("inner", "size"),
    "Struct": ("fields",),
    "Map": ("key", "value"),
}


def name_for(value: object) -> bytes | None:
    if not (pl := imported("polars")):
        return None
    if isinstance(value, pl.LazyFrame):
        raise UnsupportedValue("a LazyFrame is a query, whose sources can change. Use collect().")
    if _is_dtype(value):
        return b"polars.DataType"
    for name in "Series", "DataFrame", "Schema", "Field", "Categories":
        if isinstance(value, cls := getattr(pl, name, ())):
            if type(value) is not cls:
                raise subclass_refusal(value, f"polars' {name}")
            return b"polars." + name.encode()
    return None


def _pl() -> Any:
    return library("polars")


def _is_dtype(value: object) -> bool:
    """A dtype may be written as an instance or as its class."""
    return isinstance(value, _pl().DataType | type(_pl().DataType))


def _dtype(child: Any) -> Any:
    require(_is_dtype(child), "expected a polars dtype")
    return child


def _split_dtype(dtype: Any) -> Children:
    cls = dtype.base_type()
    if cls.__name__ not in _DTYPES or cls is not getattr(_pl(), cls.__name__):
        raise UnsupportedValue(f"the polars dtype {cls.__name__} is not supported.")
    if dtype is cls:
        return cls.__name__, None
    return cls.__name__, [getattr(dtype, name) for name in _DTYPES[cls.__name__]]


def _rebuild_dtype(children: Children) -> Any:
    pl, (name, arguments) = _pl(), children
    attributes, cls = _DTYPES[name], getattr(pl, name)
    if arguments is None:
        return cls
    for attribute, argument in zip(attributes, typed(arguments, list), strict=True):
        if attribute in ("inner", "key", "value"):
            _dtype(argument)
        elif attribute == "categories":
            typed(argument, pl.Series if name == "Enum" else pl.Categories)
        elif attribute == "fields":
            arguments = [[typed(field, pl.Field) for field in typed(argument, list)]]
        else:
            typed(argument, str if attribute.startswith("time") else int, type(None))
    return cls(*arguments)


def _layout(series: Any) -> Children:
    """Requires: the series has no name. polars would read some names as patterns."""
    pl, dtype = _pl(), series.dtype
    kind, has_nulls = type(dtype).__name__, series.null_count() > 0
    if kind in ("String", "Binary"):
        return None, series.to_list()
    if kind == "Categorical":  # its codes depend on the process, but a function can read them
        return None, (series.cast(pl.String).to_list(), _layout(series.to_physical()))
    if kind in (*_TIMES, "Enum", "Decimal"):
        return _layout(series.to_physical())
    if kind == "Map":
        return _layout(series.map.entries())
    valid = series.is_not_null().to_numpy() if has_nulls or kind not in _NUMBERS else None
    if kind in _NUMBERS:
        filled = series.fill_null(False if kind == "Boolean" else 0) if has_nulls else series
        return valid, filled.to_numpy()
    if kind in ("Int128", "UInt128"):
        filled = series.fill_null(0)
        halves = filled // pl.Series([2**64], dtype=dtype), filled
        return valid, [half.cast(pl.UInt64, wrap_numerical=True).to_numpy() for half in halves]
    if kind == "Struct":
        return valid, [_split_series(field)[2:] for field in series.struct.unnest().get_columns()]
    if kind == "List":
        lengths = series.list.len().fill_null(0).to_numpy().astype(np.int64)
        return valid, (lengths, _layout(_exploded(series.filter(pl.Series(lengths > 0)))))
    if kind == "Array":
        items = _exploded(series.drop_nulls() if dtype.size else series.clear())
        if has_nulls:
            present = np.repeat(np.asarray(valid), dtype.size)
            items = _gather(items, np.cumsum(present) - 1, present)
        return valid, _layout(items)
    return valid, None  # Null, or a dtype that `_split_dtype` refuses


def _exploded(lists: Any) -> Any:
    """Requires: no list is empty or null."""
    return lists.explode() if len(lists) else _pl().Series(dtype=lists.dtype.inner)


def _gather(series: Any, rows: NDArray[Any], valid: NDArray[Any]) -> Any:
    """Return these rows of a series, with a null wherever `valid` is false."""
    return series.gather(_pl().Series(rows * valid).scatter(np.flatnonzero(~valid), None))


def _series(dtype: Any, layout: Any) -> Any:
    """Return the nameless series for a dtype and an untrusted layout."""
    pl, kind, (valid, values) = _pl(), type(dtype).__name__, typed(layout, tuple)
    if kind in ("String", "Binary", "Categorical"):
        items = typed(values[0] if kind == "Categorical" else values, list)
        cls, plain = (bytes, pl.Binary) if kind == "Binary" else (str, pl.String)
        require(set(map(type, items)) <= {cls, type(None)}, f"expected {cls.__name__} values")
        return pl.Series(items, dtype=plain).cast(dtype)
    if kind in _TIMES:
        return _series(pl.Int32() if kind == "Date" else pl.Int64(), layout).cast(dtype)
    if kind == "Decimal":  # a cast from integers would multiply them by the scale
        return (_series(pl.Int128(), layout).cast(pl.String) + f"e-{dtype.scale}").cast(dtype)
    if kind == "Map":
        return _series(pl.List(pl.Struct({"key": dtype.key, "value": dtype.value})), layout).cast(
            dtype
        )
    if kind == "Enum":
        members = dtype.categories.alias("").cast(dtype)
        return members.gather(_series(members.to_physical().dtype, layout))
    if kind in _NUMBERS:
        require(vector(values, "biuf").dtype.isnative and values.itemsize <= 8, "wrong dtype")
        series = pl.Series(values.view(np.uint8) != 0 if values.dtype == bool else values)
    else:
        series = _without_nulls(dtype, values, len(vector(valid, "b")))
    if valid is not None and not vector(valid, "b", len(series)).all():
        series = _gather(series, np.arange(len(series)), valid)
    require(series.dtype == dtype, "a series has the wrong dtype")
    return series


def _without_nulls(dtype: Any, values: Any, count: int) -> Any:
    pl, kind = _pl(), type(dtype).__name__
    if kind in ("Int128", "UInt128"):
        high, low = (vector(half, "u", count).astype(np.uint64) for half in typed(values, list))
        high = pl.Series(high.view(np.int64) if kind == "Int128" else high).cast(dtype)
        return high * pl.Series([2**64], dtype=dtype) + pl.Series(low).cast(dtype)
    if kind == "Struct":
        pairs = zip(dtype.fields, typed(values, list), strict=True)
        fields = [_rebuild_series((field.name, field.dtype, *rest)) for field, rest in pairs]
        return _rebuild_frame((count, fields)).to_struct()
    if kind == "List":
        lengths, layout = typed(values, tuple)
        return _lists(_series(dtype.inner, layout), vector(lengths, "i", count))
    if kind == "Array":
        items = _series(dtype.inner, values)
        require(len(items) == count * dtype.size, "an array has the wrong size")
        if len(items) and not dtype.inner.is_nested():
            return items.reshape((count, dtype.size))
        return _lists(items, np.full(count, dtype.size)).list.to_array(dtype.size)
    require(kind == "Null", "expected an instance of a polars dtype")
    return pl.repeat(None, count, dtype=pl.Null, eager=True).alias("")


def _lists(items: Any, lengths: NDArray[Any]) -> Any:
    require_within(lengths, 0, len(items) + 1)
    require(lengths.sum() == len(items), "lists have the wrong lengths")
    frame = _pl().DataFrame({"row": np.repeat(np.arange(len(lengths)), lengths), "item": items})
    filled = frame.group_by("row", maintain_order=True).agg("item")["item"].alias("")
    choices = items.clear().implode().append(filled)
    return choices.gather(np.cumsum(lengths > 0) * (lengths > 0))


def _split_series(series: Any) -> Children:
    refuse_attributes(series, {"_s", *series._accessors})
    flags = series.flags
    order = flags["SORTED_ASC"] - flags["SORTED_DESC"] if len(series) > 1 else 0
    return series.name, series.dtype, _layout(series.alias("")), order


def _rebuild_series(children: Children) -> Any:
    name, dtype, layout, order = children
    series = _series(typed(dtype, _pl().DataType), layout)
    if typed(order, int):  # polars trusts this flag
        checks = (series.is_sorted(descending=order < 0, nulls_last=last) for last in (False, True))
        require(any(checks), "a series is flagged as sorted, but is not")
        series = series.set_sorted(descending=order < 0)
    return series.alias(typed(name, str))


def _split_frame(frame: Any) -> Children:
    refuse_attributes(frame, {"_df", *frame._accessors})
    return frame.height, frame.get_columns()


def _rebuild_frame(children: Children) -> Any:
    pl, (height, columns) = _pl(), children
    named = {typed(column, pl.Series).name: column for column in typed(columns, list)}
    require(len(named) == len(columns), "two columns have the same name")
    require(all(len(column) == height for column in columns), "a column has the wrong length")
    return pl.DataFrame(named) if columns or not height else pl.DataFrame(height=typed(height, int))


def _rebuild_schema(children: Children) -> Any:
    (dtypes,) = children
    return _pl().Schema({typed(name, str): _dtype(d) for name, d in typed(dtypes, dict).items()})


def _codec(
    split: Callable[[Any], Children], rebuild: Callable[[Children], Any], *fields: str
) -> Codec:
    """Return a codec that reports a panic, which is not an Exception, as a ValueError."""

    @functools.wraps(rebuild)
    def guarded(children: Children) -> Any:
        try:
            return rebuild(children)
        except _pl().exceptions.PanicException as panic:
            raise ValueError(f"polars rejected the value: {panic}") from None

    return Codec(split, guarded, fields)


CODECS = {
    b"polars.DataType": _codec(_split_dtype, _rebuild_dtype),
    b"polars.Categories": _codec(
        lambda categories: (categories.name(), categories.namespace(), categories.physical()),
        lambda parts: _pl().Categories(*parts),
    ),
    b"polars.Field": _codec(
        lambda field: (field.name, field.dtype),
        lambda parts: _pl().Field(typed(parts[0], str), _dtype(parts[1])),
    ),
    b"polars.Schema": _codec(lambda schema: (dict(schema),), _rebuild_schema),
    b"polars.Series": _codec(_split_series, _rebuild_series, "name", "dtype", "values", "flags"),
    b"polars.DataFrame": _codec(_split_frame, _rebuild_frame, "height", "columns"),
}

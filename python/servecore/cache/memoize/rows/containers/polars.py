"""polars' frames and series. They are read through Arrow's C interface, which needs no pyarrow."""

import sys
from typing import Any

from servecore import _core
from servecore.cache.memoize.rows.columns import Columns, shape_column
from servecore.values.codec import UnsupportedValue

row_count = len


def supports(value: Any) -> bool:
    pl = sys.modules["polars"]
    return type(value) in (pl.DataFrame, pl.Series)


def for_key(name: str, value: Any) -> tuple[Any, Columns]:
    pl = sys.modules["polars"]
    is_series = type(value) is pl.Series
    view, converted, objects = _view(value.to_frame() if is_series else value)
    named = [(f'{name}["{series.name}"]', series.to_list()) for series in objects]
    return (is_series, view.schema(), converted), [(name, view), *named]


def take(value: Any, rows: list[int] | None) -> Any:
    return value if rows is None else value[rows]


def join(values: list[Any]) -> Any:
    return sys.modules["polars"].concat(values, rechunk=True)


def split(name: str, value: Any) -> tuple[Any, Columns]:
    is_series = type(value) is sys.modules["polars"].Series
    columns = [shape_column(name, value.shape)]
    schema = []
    for series in [value] if is_series else value.get_columns():
        path = name if is_series else f'{name}["{series.name}"]'
        columns.append((path, _to_list(series.alias(""))))
        schema.append((series.name, series.dtype))
    return (is_series, schema), columns


def rebuild(kind: Any, columns: list[Any]) -> Any:
    is_series, schema = kind
    stored = zip(schema, columns[1:], strict=True)
    series = [_from_list(dtype, items).alias(name) for (name, dtype), items in stored]
    if is_series:
        return series[0]
    frame = sys.modules["polars"].DataFrame
    return frame(series) if series else frame(height=len(columns[0]))


def _view(frame: Any) -> tuple[_core.TableView, list[Any], list[Any]]:
    """Return a view, the columns that it does not show as they are, and the columns of objects."""
    # A series loses its name before it is converted, since polars reads some names as patterns.
    pl = sys.modules["polars"]
    sources, converted, objects = [], [], []
    for position, dtype in enumerate(frame.dtypes):
        cls = type(dtype)
        if cls is pl.Object:
            objects.append(frame.to_series(position))
        elif cls is pl.Categorical:
            # Its Arrow form has a dictionary of just this batch's strings, and other codes.
            series = frame.to_series(position).alias("")
            sources += [series.cast(pl.String), series.to_physical()]
        elif cls in (pl.List, pl.Array, pl.Struct) and "Categorical" in repr(dtype):
            series = frame.to_series(position).alias("")
            sources += [series, series.to_physical()]
        else:
            continue
        converted.append((position, frame.columns[position], repr(dtype)))
    if len(converted) < frame.width:
        names = [name for _, name, _ in converted]
        sources.append(_without(frame, names) if names else frame)
    return _core.TableView(sources, frame.height), converted, objects


def _without(frame: Any, names: list[str]) -> Any:
    rest = frame.clone()  # `drop` would run a query, which takes ten times as long
    for name in names:
        rest.drop_in_place(name)
    return rest


def _to_list(series: Any) -> list[Any]:
    # Dates and times are stored as integers, since Python's own would lose nanoseconds.
    items: list[Any] = (series.to_physical() if series.dtype.is_temporal() else series).to_list()
    rebuilt = _from_list(series.dtype, items)
    if _view(rebuilt.to_frame())[0].contents() != _view(series.to_frame())[0].contents():
        raise UnsupportedValue(
            f"a column of {series.dtype} could not be rebuilt exactly from rows."
        )
    return items


def _from_list(dtype: Any, items: list[Any]) -> Any:
    pl = sys.modules["polars"]
    if dtype.is_temporal():
        return pl.Series("", items, pl.Int64).cast(dtype)
    return pl.Series("", items, dtype)

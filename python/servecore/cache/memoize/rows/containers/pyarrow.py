"""Arrow's tables, record batches, arrays and chunked arrays."""

import bisect
import itertools
import re
import sys
from typing import Any

from servecore import _core
from servecore.cache.memoize.rows.columns import Columns, shape_column
from servecore.values.codec import UnsupportedValue

# `Table.from_pandas` notes a RangeIndex in the schema's metadata. An index is no part of a row.
_RANGE_INDEX = re.compile(rb'^\{"index_columns": \[\{"kind": "range", [^{}]*\}\]')

row_count = len


def supports(value: Any) -> bool:
    pa = sys.modules["pyarrow"]
    return isinstance(value, (pa.Table, pa.RecordBatch, pa.Array, pa.ChunkedArray))


def for_key(name: str, value: Any) -> tuple[Any, Columns]:
    view = _view(_without_range_index(value) if _is_table(value) else value)
    return (type(value).__name__, view.schema()), [(name, view)]


def take(value: Any, rows: list[int] | None) -> Any:
    pa = sys.modules["pyarrow"]
    if rows is None:
        return value
    if isinstance(value, pa.Array):
        return _take_array(value, rows)
    if isinstance(value, pa.ChunkedArray):
        # Arrow's own `take` would merge the chunks' dictionaries, and so change their codes.
        chunks, start = [], 0
        for chunk in value.chunks:
            begin, end = (bisect.bisect_left(rows, row) for row in (start, start + len(chunk)))
            chunks.append(_take_array(chunk, [row - start for row in rows[begin:end]]))
            start += len(chunk)
        return pa.chunked_array(chunks, value.type)
    arrays = [take(column, rows) for column in value.columns]
    return type(value).from_arrays(arrays, schema=value.schema) if arrays else value[: len(rows)]


def join(values: list[Any]) -> Any:
    pa, first = sys.modules["pyarrow"], values[0]
    if isinstance(first, pa.ChunkedArray):
        return pa.chunked_array([chunk for value in values for chunk in value.chunks], first.type)
    if isinstance(first, pa.Array):
        joined = pa.concat_arrays(values)
        if "dictionary" in str(first.type):  # Arrow merges those that differ, and changes codes
            starts = itertools.accumulate(map(len, values), initial=0)
            for value, start in zip(values, starts, strict=False):
                if not joined.slice(start, len(value)).equals(value):
                    raise ValueError("arrays with different dictionaries cannot be joined")
        return joined
    arrays = [join([value.column(i) for value in values]) for i in range(first.num_columns)]
    return type(first).from_arrays(arrays, schema=first.schema)


def split(name: str, value: Any) -> tuple[Any, Columns]:
    pa = sys.modules["pyarrow"]
    columns = [shape_column(name, value.shape if _is_table(value) else (len(value),))]
    if _is_table(value):
        schema, arrays = _without_range_index(value).schema, value.columns
        names = [f'{name}["{column}"]' for column in value.column_names]
    else:
        schema, arrays, names = pa.schema([("", value.type)]), [value], [name]
    stored = [to_list(array) for array in arrays]
    columns += [(path, items) for path, (_, items) in zip(names, stored, strict=True)]
    container = "Array" if isinstance(value, pa.Array) else type(value).__name__
    return (container, schema, [dictionary for dictionary, _ in stored]), columns


def rebuild(kind: Any, columns: list[Any]) -> Any:
    pa = sys.modules["pyarrow"]
    container, schema, dictionaries = kind
    stored = zip(schema.types, dictionaries, columns[1:], strict=True)
    arrays = [from_list(*column) for column in stored]
    if container == "Array":
        return arrays[0]
    if container == "ChunkedArray":
        return pa.chunked_array(arrays)
    cls = pa.Table if container == "Table" else pa.RecordBatch
    if not arrays:  # `from_arrays` would have no rows
        rows = cls.from_arrays([pa.nulls(len(columns[0]))], names=[""])
        return rows.select([]).replace_schema_metadata(schema.metadata)
    return cls.from_arrays(arrays, schema=schema)


def to_list(array: Any) -> tuple[Any, list[Any]]:
    """Return an array's dictionary or None, and a value for each row."""
    pa = sys.modules["pyarrow"]
    if isinstance(array, pa.ChunkedArray):
        array = array.chunk(0) if array.num_chunks == 1 else array.combine_chunks()
    plain = array.storage if isinstance(array, pa.ExtensionArray) else array
    dictionary = None
    if pa.types.is_dictionary(plain.type):
        dictionary, items = plain.dictionary, plain.indices.to_pylist()
    elif integers := _integer_type(plain.type):
        items = plain.view(integers).to_pylist()
    elif _is_list_of_numbers(plain.type) and plain.flatten().null_count == 0:
        items = [row.values.to_numpy() if row.is_valid else None for row in plain]
    else:
        items = plain.to_pylist()
    if _view(from_list(array.type, dictionary, items)).contents() != _view(array).contents():
        raise UnsupportedValue(f"a column of {array.type} could not be rebuilt exactly from rows.")
    return dictionary, items


def from_list(data_type: Any, dictionary: Any, items: list[Any]) -> Any:
    pa = sys.modules["pyarrow"]
    if isinstance(data_type, pa.BaseExtensionType):
        return data_type.wrap_array(from_list(data_type.storage_type, dictionary, items))
    if dictionary is not None:
        codes = pa.array(items, data_type.index_type)
        return pa.DictionaryArray.from_arrays(codes, dictionary, ordered=data_type.ordered)
    if integers := _integer_type(data_type):
        return pa.array(items, integers).view(data_type)
    return pa.array(items, data_type)


def _is_table(value: Any) -> bool:
    pa = sys.modules["pyarrow"]
    return isinstance(value, (pa.Table, pa.RecordBatch))


def _view(value: Any) -> _core.TableView:
    pa = sys.modules["pyarrow"]
    stream = pa.chunked_array([value]) if isinstance(value, pa.Array) else value
    return _core.TableView([stream], len(value))


def _without_range_index(table: Any) -> Any:
    metadata = table.schema.metadata
    if not metadata or b"pandas" not in metadata:
        return table
    metadata[b"pandas"] = _RANGE_INDEX.sub(b'{"index_columns": []', metadata[b"pandas"])
    return table.replace_schema_metadata(metadata)


def _take_array(array: Any, rows: list[int]) -> Any:
    pa = sys.modules["pyarrow"]
    try:
        return array.take(pa.array(rows, pa.int64()))
    except NotImplementedError:  # as for string views
        return pa.concat_arrays([array[:0], *(array.slice(row, 1) for row in rows)])


def _integer_type(data_type: Any) -> Any:
    """The type that a date or time is stored as, since Python's own would lose nanoseconds."""
    pa = sys.modules["pyarrow"]
    is_temporal = pa.types.is_temporal(data_type)
    return {32: pa.int32(), 64: pa.int64()}.get(data_type.bit_width) if is_temporal else None


def _is_list_of_numbers(data_type: Any) -> bool:
    types = sys.modules["pyarrow"].types
    lists = (types.is_list, types.is_large_list, types.is_fixed_size_list)
    return any(test(data_type) for test in lists) and (
        types.is_integer(data_type.value_type) or types.is_floating(data_type.value_type)
    )

"""Arrow tables, record batches, arrays, chunked arrays, types, fields and schemas.

An array is stored as its type and its layout, `(length, buffers, children's layouts)`. The layout
is that of a compact copy: it starts at offset 0, and has nothing under a null. Arrow's IPC format
is not used, because its reader decompresses, and runs the deserializers of extension types.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.extras import imported
from servecore.values.checks import library, require, typed, vector
from servecore.values.codec import Children, Codec, UnsupportedValue, qualified_name

_TENSOR_AXES = ("shape", "dim_names", "permutation")
# The class of a type, the function that makes it, and the attributes that are its arguments.
_FACTORIES = {
    "TimestampType": ("timestamp", "unit", "tz"),
    "Time32Type": ("time32", "unit"),
    "Time64Type": ("time64", "unit"),
    "DurationType": ("duration", "unit"),
    "FixedSizeBinaryType": ("binary", "byte_width"),
    **{f"Decimal{n}Type": (f"decimal{n}", "precision", "scale") for n in (32, 64, 128, 256)},
    "ListType": ("list_", "value_field"),
    "LargeListType": ("large_list", "value_field"),
    "ListViewType": ("list_view", "value_field"),
    "LargeListViewType": ("large_list_view", "value_field"),
    "FixedSizeListType": ("list_", "value_field", "list_size"),
    "MapType": ("map_", "key_field", "item_field", "keys_sorted"),
    "StructType": ("struct", "fields"),
    "SparseUnionType": ("sparse_union", "fields", "type_codes"),
    "DenseUnionType": ("dense_union", "fields", "type_codes"),
    "DictionaryType": ("dictionary", "index_type", "value_type", "ordered"),
    "RunEndEncodedType": ("run_end_encoded", "run_end_type", "value_type"),
    "UuidType": ("uuid",),
    "Bool8Type": ("bool8",),
    "JsonType": ("json_", "storage_type"),
    "OpaqueType": ("opaque", "storage_type", "type_name", "vendor_name"),
    "FixedShapeTensorType": ("fixed_shape_tensor", "value_type", *_TENSOR_AXES),
}
_CLASSES = ("Array", "ChunkedArray", "DataType", "Field", "Schema", "Table", "RecordBatch")
_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}


def name_for(value: object) -> bytes | None:
    if pa := imported("pyarrow"):
        for name in _CLASSES:
            if isinstance(value, getattr(pa, name)):
                return b"pyarrow." + name.encode()
    return None


def _pa() -> Any:
    return library("pyarrow")


def _split_type(kind: Any) -> Children:
    pa, name = _pa(), type(kind).__name__
    if type(kind) is pa.DataType and not str(kind).endswith(("month_interval", "time_interval")):
        return str(kind), [], None
    if name not in _FACTORIES or type(kind).__module__ != "pyarrow.lib":
        raise UnsupportedValue(
            f"the Arrow type {kind} is not supported. "
            f"Register {qualified_name(type(kind))} with register_node."
        )
    arguments = [list(kind) if a == "fields" else getattr(kind, a) for a in _FACTORIES[name][1:]]
    # A function can read the name of a map's entries, though no factory can set it.
    return name, arguments, kind.field(0).name if name == "MapType" else None


def _rebuild_type(children: Children) -> Any:
    pa, (name, arguments, _) = _pa(), children
    if typed(name, str) not in _FACTORIES:
        return pa.type_for_alias(name)
    factory, *names = _FACTORIES[name]
    _check_type_arguments(name, dict(zip(names, typed(arguments, list), strict=True)))
    return getattr(pa, factory)(*arguments)


def _check_type_arguments(name: str, arguments: dict[str, Any]) -> None:
    """Arrow's factories abort the process on some of the arguments that this rejects."""
    pa = _pa()
    for key, argument in arguments.items():
        if key.endswith(("_type", "_field")):
            typed(argument, pa.DataType if key.endswith("_type") else pa.Field)
        elif key in ("byte_width", "list_size"):
            require(0 <= typed(argument, int) < 2**27, f"{key} is out of range")
        elif key in ("unit", "tz", "type_name", "vendor_name"):
            typed(argument, str, type(None))
    fields = [typed(field, pa.Field) for field in typed(arguments.get("fields", []), list)]
    if "type_codes" in arguments:
        codes = [typed(code, int) for code in typed(arguments["type_codes"], list)]
        distinct = set(codes) & set(range(128))
        require(len(codes) == len(distinct) == len(fields), "a union has invalid type codes")
    if name == "JsonType":
        require(str(arguments["storage_type"]) in {"string", "large_string", "string_view"}, name)
    if name == "FixedShapeTensorType":
        _, shape, names, order = arguments.values()
        require(len(typed(shape, list)) <= 64, "a tensor type has too many axes")
        extents = [typed(extent, int) for extent in shape]
        require(min(extents, default=0) >= 0, "a tensor type has a negative extent")
        require(math.prod(max(n, 1) for n in extents) < 2**31, "a tensor type is too large")
        require(names is None or len(typed(names, list)) == len(shape), "invalid dim_names")
        axes = list(range(len(shape)))
        require(order is None or sorted(typed(order, list)) == axes, "invalid permutation")


def _rebuild_field(children: Children) -> Any:
    name, kind, nullable, metadata = children
    kind = typed(kind, _pa().DataType)
    return _pa().field(typed(name, str), kind, typed(nullable, bool), _metadata(metadata))


def _rebuild_schema(children: Children) -> Any:
    pa, (fields, metadata) = _pa(), children
    return pa.schema([typed(field, pa.Field) for field in typed(fields, list)], _metadata(metadata))


def _metadata(child: Any) -> dict[bytes, bytes] | None:
    if child is None:
        return None
    return {typed(key, bytes): typed(text, bytes) for key, text in typed(child, dict).items()}


def _elements(buffer: Any, dtype: Any, start: int, count: int) -> NDArray[Any]:
    if not count:  # an empty array's buffers may be missing
        return np.empty(0, dtype)
    return np.frombuffer(buffer, dtype, count, start * np.dtype(dtype).itemsize)


def _bits(buffer: Any, start: int, count: int) -> NDArray[np.bool_]:
    skipped = start % 8
    packed = _elements(buffer, np.uint8, start // 8, (skipped + count + 7) // 8 if count else 0)
    return np.unpackbits(packed, bitorder="little")[skipped : skipped + count].view(bool)


def _packed(bits: NDArray[np.bool_]) -> NDArray[np.uint8]:
    return np.packbits(bits, bitorder="little")


def _layout(array: Any) -> Children:
    pa, kind, count, start = _pa(), array.type, len(array), array.offset
    if not getattr(array, "is_cpu", True):
        raise UnsupportedValue("only Arrow data in the CPU's memory can be cached.")
    if isinstance(kind, pa.BaseExtensionType):
        return _layout(array.storage)
    if isinstance(kind, pa.DictionaryType):
        return _layout(array.indices), _layout(array.dictionary)
    if type(kind) is pa.DataType and str(kind) in _VIEWS:
        return _layout(array.cast(_VIEWS[str(kind)]))
    if pa.types.is_null(kind):
        return count, [None], []
    buffers = array.buffers()
    valid = _bits(buffers[0], start, count) if array.null_count and buffers[0] else None
    data, children = _parts(array, buffers, valid)
    validity = None if valid is None else _packed(valid)
    return count, [validity, *(part.view(np.uint8) for part in data)], list(map(_layout, children))


def _parts(array: Any, buffers: list[Any], valid: Any) -> tuple[list[NDArray[Any]], list[Any]]:
    """Return the buffers that follow an array's validity bitmap, and its child arrays."""
    pa, kind, count, start = _pa(), array.type, len(array), array.offset
    if pa.types.is_boolean(kind):
        bits = _bits(buffers[1], start, count)
        return [_packed(bits if valid is None else bits & valid)], []
    if isinstance(kind, pa.StructType | pa.UnionType):
        dtypes = (np.int8, np.int32)[: kind.num_buffers - 1]  # a union's type codes and offsets
        data = [_elements(buffers[i], dtype, start, count) for i, dtype in enumerate(dtypes, 1)]
        return data, [array.field(i) for i in range(kind.num_fields)]
    if isinstance(kind, pa.FixedSizeListType):
        return [], [array.values.slice(start * kind.list_size, count * kind.list_size)]
    if isinstance(kind, pa.RunEndEncodedType):
        runs = array.find_physical_offset(), array.find_physical_length()
        ends = np.minimum(array.run_ends.slice(*runs).to_numpy() - start, count)
        return [], [pa.array(ends, kind.run_end_type), array.values.slice(*runs)]
    if kind.num_buffers == 3 or kind.num_fields:
        return _variable_parts(array, buffers, valid)
    width = kind.bit_width // 8
    values = _elements(buffers[1], np.uint8, start * width, count * width)
    if valid is not None:
        values = values.copy()
        values.reshape(count, width)[~valid] = 0
    return [values], []


def _variable_parts(
    array: Any, buffers: list[Any], valid: Any
) -> tuple[list[NDArray[Any]], list[Any]]:
    """`_parts` for strings, binaries, lists and maps."""
    kind, count, start = array.type, len(array), array.offset
    dtype = np.int64 if type(array).__name__.startswith("Large") else np.int32
    if kind.num_fields and kind.num_buffers == 3:  # a list view, which has sizes too
        sizes = _elements(buffers[2], dtype, start, count) * dtype(1 if valid is None else valid)
        return [np.cumsum(sizes, dtype=dtype) - sizes, sizes], [array.flatten()]
    offsets = _elements(buffers[1], dtype, start, count + 1) if count else np.zeros(1, dtype)
    first, last = int(offsets[0]), int(offsets[-1])
    hidden = [] if valid is None else np.flatnonzero((np.diff(offsets) > 0) & ~valid).tolist()
    starts = [first, *(int(offsets[row + 1]) for row in hidden)]
    stops = [*(int(offsets[row]) for row in hidden), last]
    if hidden:
        offsets = np.cumsum(np.append(0, np.diff(offsets) * valid), dtype=dtype)
    elif first:
        offsets = offsets - first
    if kind.num_fields:
        pieces = [array.values.slice(a, b - a) for a, b in zip(starts, stops, strict=True)]
        return [offsets], [_pa().concat_arrays(pieces) if hidden else pieces[0]]
    pieces = [_elements(buffers[2], np.uint8, a, b - a) for a, b in zip(starts, stops, strict=True)]
    return [offsets, np.concatenate(pieces) if hidden else pieces[0]], []


def _array(kind: Any, layout: Any) -> Any:
    """Return the array for a type and an untrusted layout, fully validated."""
    pa = _pa()
    typed(layout, tuple)
    if isinstance(typed(kind, pa.DataType), pa.BaseExtensionType):
        return kind.wrap_array(_array(kind.storage_type, layout))
    if isinstance(kind, pa.DictionaryType):
        indices, values = layout
        indices, values = _array(kind.index_type, indices), _array(kind.value_type, values)
        return pa.DictionaryArray.from_arrays(indices, values, ordered=kind.ordered, safe=True)
    if type(kind) is pa.DataType and str(kind) in _VIEWS:
        return _array(pa.type_for_alias(_VIEWS[str(kind)]), layout).cast(kind)
    count, parts, layouts = layout
    require(typed(count, int) >= 0, "an array has a negative length")
    require(len(typed(parts, list)) == kind.num_buffers, "an array has the wrong number of buffers")
    require(len(typed(layouts, list)) == kind.num_fields, "an array has the wrong children")
    children = [_array(kind.field(i).type, child) for i, child in enumerate(layouts)]
    # Arrow aborts the process, before any validation, on what the next checks reject.
    validity, nulls = None, 0
    if parts[0] is not None:
        has_bitmap = not isinstance(kind, pa.UnionType | pa.RunEndEncodedType)
        require(has_bitmap and not pa.types.is_null(kind), "this type has no validity bitmap")
        validity = _buffer(vector(parts[0], "u", (count + 7) // 8))
        nulls = count - int(np.count_nonzero(_bits(validity, 0, count)))
    if isinstance(kind, pa.MapType):
        require(not children[0].null_count + children[0].field(0).null_count, "a map key is null")
    buffers = [validity if nulls else None, *map(_buffer, parts[1:])]
    array = pa.Array.from_buffers(kind, count, buffers, nulls or -1, children=children)
    array.validate(full=True)
    return array


def _buffer(child: Any) -> Any:
    return _pa().py_buffer(vector(child, "u"))


def _layouts(chunked: Any) -> list[Children]:
    return [_layout(chunk) for chunk in chunked.chunks]


def _chunked(kind: Any, layouts: Any) -> Any:
    chunks = [_array(kind, layout) for layout in typed(layouts, list)]
    require(sum(map(len, chunks)) < 2**63, "a chunked array is too long")
    return _pa().chunked_array(chunks, typed(kind, _pa().DataType))


def _column_codec(table: str, split: Callable[[Any], Any], column: Callable[..., Any]) -> Codec:
    """A column remembers its name in the table that it came from, which `to_pandas` shows."""

    def rebuild(children: Children) -> Any:
        kind, layout, name = children
        values = column(kind, layout)
        if name is None:
            return values
        return getattr(_pa(), table).from_arrays([values], names=[typed(name, str)]).column(0)

    return Codec(
        lambda values: (values.type, split(values), getattr(values, "_name", None)),
        rebuild,
        ("type", "values", "name"),
    )


def _table_codec(name: str, split: Callable[[Any], Any], column: Callable[..., Any]) -> Codec:
    def rebuild(children: Children) -> Any:
        pa, (schema, rows, layouts) = _pa(), children
        cls, pairs = getattr(pa, name), zip(typed(schema, pa.Schema), layouts, strict=True)
        columns = [column(field.type, layout) for field, layout in pairs]
        require(all(len(values) == rows for values in columns), "a column has the wrong length")
        if not columns:  # only removing the last column makes a table with rows alone
            nulls = _array(pa.null(), (rows, [None], []))
            return cls.from_arrays([nulls], names=[""], metadata=schema.metadata).select([])
        return cls.from_arrays(columns, schema=schema)

    return Codec(
        lambda table: (table.schema, table.num_rows, [split(values) for values in table.columns]),
        rebuild,
        ("schema", "num_rows", "columns"),
    )


CODECS = {
    b"pyarrow.DataType": Codec(_split_type, _rebuild_type),
    b"pyarrow.Field": Codec(lambda f: (f.name, f.type, f.nullable, f.metadata), _rebuild_field),
    b"pyarrow.Schema": Codec(lambda schema: (list(schema), schema.metadata), _rebuild_schema),
    b"pyarrow.Array": _column_codec("RecordBatch", _layout, _array),
    b"pyarrow.ChunkedArray": _column_codec("Table", _layouts, _chunked),
    b"pyarrow.Table": _table_codec("Table", _layouts, _chunked),
    b"pyarrow.RecordBatch": _table_codec("RecordBatch", _layout, _array),
}

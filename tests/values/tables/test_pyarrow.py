"""Arrow data as values."""

import decimal

import numpy as np
import pyarrow as pa
import pytest
from codec_checks import colliding, mutants, put_together, take_apart

import servecore as sc
from servecore import _core

LISTS = [[1, None], None, [], [3], [4, 5]]
TEXTS = ["a", None, "", "longer than twelve bytes é", "b"]
NUMBERS = [1, None, 0, 3, 4]
CODES = pa.array([0, 1, 1, 0, 1], pa.int8())
MEMBERS = [pa.array(NUMBERS), pa.array(TEXTS)]
PAIRS = [[1, 2], None, [3, None], [5, 6], [7, 8]]
TABLE = pa.table({"a": NUMBERS, "b": TEXTS})


def dictionary(indices, values, **options):
    return pa.DictionaryArray.from_arrays(pa.array(indices, pa.int8()), values, **options)


def extension(kind, values):
    return kind.wrap_array(pa.array(values, kind.storage_type))


def with_first_field(field):
    return TABLE.cast(TABLE.schema.set(0, field))


ARRAYS = {
    **{
        str(kind): pa.array(NUMBERS, kind)
        for kind in (
            *(pa.int64(), pa.uint64(), pa.int8(), pa.float64(), pa.date32(), pa.time32("s")),
            *(pa.time64("ns"), pa.duration("s"), pa.duration("ms"), pa.timestamp("s")),
            *(pa.timestamp("s", "UTC"), pa.timestamp("s", "Asia/Tokyo")),
        )
    },
    **{
        name: pa.array(TEXTS, name)
        for name in ("string", "large_string", "string_view", "binary", "binary_view")
    },
    **{
        str(kind): pa.array(LISTS, kind)
        for make in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
        for kind in (make(pa.int8()), make(pa.field("element", pa.int8())))
    },
    "zero for null": pa.array([1, 0, 0, 3, 4]),
    "negative zero": pa.array([1, None, -0.0, 3, 4]),
    "nan for null": pa.array([1, np.nan, 0, 3, 4]),
    "empty for null": pa.array([text or "" for text in TEXTS]),
    "text split elsewhere": pa.array(["", None, "a", *TEXTS[3:]]),
    "bool": pa.array([True, None, False, True, True] * 3),
    "null": pa.nulls(5),
    "half": pa.array(np.arange(5, dtype="f2")),
    "decimal": pa.array([decimal.Decimal("1.5"), None] * 2, pa.decimal128(5, 1)),
    "wider decimal": pa.array([decimal.Decimal("1.5"), None] * 2, pa.decimal128(6, 1)),
    "fixed binary": pa.array([b"ab", None, b"cd"], pa.binary(2)),
    "interval": pa.array([(1, 2, 3), None, (4, 5, 6)], pa.month_day_nano_interval()),
    "fixed list": pa.array(PAIRS, pa.list_(pa.int8(), 2)),
    "struct": pa.array([{"x": 1, "y": ["a"]}, None, {"x": None, "y": None}]),
    "empty struct": pa.array([{}, None, {}]),
    "map": pa.array([[("k", 1)], None, [], [("l", None)]], pa.map_(pa.string(), pa.int8())),
    "dictionary": dictionary([0, None, 1], ["a", "b"]),
    "reordered dictionary": dictionary([1, None, 0], ["b", "a"]),
    "unused value": dictionary([0, None, 1], ["a", "b", "c"]),
    "ordered dictionary": dictionary([0, None, 1], ["a", "b"], ordered=True),
    "list of dictionary": pa.ListArray.from_arrays([0, 1, 2, 3], dictionary([0, 0, 0], ["a"])),
    "sparse union": pa.UnionArray.from_sparse(CODES, MEMBERS),
    "dense union": pa.UnionArray.from_dense(CODES, pa.array([0, 0, 1, 1, 3], "int32"), MEMBERS),
    "runs": pa.RunEndEncodedArray.from_arrays([2, 3, 6], ["a", None, "b"]),
    "tensor": extension(pa.fixed_shape_tensor(pa.int8(), [1, 2]), PAIRS),
    "other tensor": extension(pa.fixed_shape_tensor(pa.int8(), [1, 2], ["h", "w"], [1, 0]), PAIRS),
    "json": extension(pa.json_(), ["1", None, "{}"]),
    "uuid": extension(pa.uuid(), [bytes(16), None, b"x" * 16]),
    "bool8": extension(pa.bool8(), NUMBERS),
    "opaque": extension(pa.opaque(pa.int8(), "type", "vendor"), NUMBERS),
}
VALUES = ARRAYS | {
    "one chunk": pa.chunked_array([NUMBERS]),
    "two chunks": pa.chunked_array([NUMBERS[:2], NUMBERS[2:]]),
    "no chunks": pa.chunked_array([], pa.int64()),
    "table": TABLE,
    "batch": TABLE.to_batches()[0],
    "renamed": TABLE.rename_columns(["a", "a"]),
    "metadata": TABLE.replace_schema_metadata({"k": "v"}),
    "field metadata": with_first_field(pa.field("a", pa.int64(), metadata={"k": "v"})),
    "nullable": pa.table({"a": [1]}),
    "not nullable": pa.table({"a": [1]}, pa.schema([pa.field("a", pa.int64(), False)])),
    "rows alone": TABLE.replace_schema_metadata({"k": "v"}).select([]),
    "batch of rows alone": TABLE.to_batches()[0].select([]),
    "nothing": pa.table({}),
    "schema": TABLE.schema,
    "field": TABLE.schema[0],
    "type": pa.int64(),
}


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, pa.Array | pa.ChunkedArray):
        assert actual.type.equals(expected.type, check_metadata=True)
        assert repr(actual.to_pylist()) == repr(expected.to_pylist())
        assert getattr(actual, "num_chunks", 1) == getattr(expected, "num_chunks", 1)
    else:
        assert actual.equals(expected, check_metadata=True)
        assert getattr(actual, "shape", None) == getattr(expected, "shape", None)


def test_values_that_differ_have_different_keys(cache):
    assert colliding(cache, VALUES) == []


@pytest.mark.parametrize("name", VALUES)
def test_hit_equals_the_original(round_trip, name):
    hit = round_trip(VALUES[name], copy=False)
    assert_equal(hit, VALUES[name])
    assert _core.encode(hit) == _core.encode(VALUES[name])


@pytest.mark.parametrize("name", ARRAYS)
def test_slice_is_stored_as_a_compact_copy(round_trip, share_an_entry, name):
    array = ARRAYS[name]
    for part in array[1:], array[2:-1], array[:0]:
        assert_equal(round_trip(part), part)
    if name != "dense union":
        assert share_an_entry(array[1:], pa.concat_arrays([array[1:]]))


@pytest.mark.parametrize("make", [pa.table, pa.record_batch])
def test_column_keeps_the_name_that_to_pandas_shows(round_trip, share_an_entry, make):
    table = make({"a": [1], "b": [1]})
    assert not share_an_entry(table["a"], table["b"])
    assert round_trip(table["b"]).to_pandas().name == "b"


def test_bytes_under_nulls_are_not_in_the_key(share_an_entry):
    validity = pa.py_buffer(bytes([0b101]))
    for items in [1, 7, 3], [True] * 3, ["a", "hidden", "c"], [[1], [7, 7], [3]]:
        full = pa.array(items)
        own = full.buffers()[1 : full.type.num_buffers]
        children = [full.values] if full.type.num_fields else None
        hiding = pa.Array.from_buffers(full.type, 3, [validity, *own], children=children)
        assert share_an_entry(hiding, pa.array([items[0], None, items[2]]))


def test_pythons_extension_type_is_refused_until_it_is_registered(round_trip):
    class Celsius(pa.ExtensionType):
        def __init__(self):
            super().__init__(pa.int64(), "test.celsius")

        def __arrow_ext_serialize__(self):
            return b""

        @classmethod
        def __arrow_ext_deserialize__(cls, storage, serialized):
            return cls()

    array = extension(Celsius(), NUMBERS)
    with pytest.raises(TypeError, match=r"Register .*Celsius with register_node"):
        round_trip(array)
    sc.register_node(Celsius, lambda _: None, lambda _: Celsius())
    assert_equal(round_trip(array), array)


@pytest.mark.parametrize(
    ("name", "buffer", "byte"), [("string", 1, 7), ("string", 2, 0), ("map", 1, 7)]
)
def test_bad_offsets_and_text_are_rejected(name, buffer, byte):
    tree = take_apart(ARRAYS[name])
    buffers = tree.children[1][1]
    buffers[buffer] = buffers[buffer].copy()
    buffers[buffer][byte] = 0xFF
    with pytest.raises(ValueError, match=r"(?i)offset|utf"):
        put_together(tree)


@pytest.mark.parametrize("count", [500, pytest.param(10_000, marks=pytest.mark.slow)])
def test_damaged_values_are_refused_or_valid(count):
    accepted = list(mutants(VALUES.values(), count))
    assert 0 < len(accepted) < count
    for value in accepted:
        if hasattr(value, "validate"):
            value.validate(full=True)
        _core.encode(value)

"""`memoize_rows` on polars, Arrow data, CSR matrices and structured arrays."""

import asyncio
import datetime as dt
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from polars.testing import assert_frame_equal
from scipy import sparse

import servecore as sc

SELECTIONS = ([2, 0], [0, 1, 2, 3], [3, 3, 1], [2])
LONG = "a string that is too long to lie in its view"


def check_round_trip(value, take, assert_same, exact=False):
    """An identity function returns each selection, and is given each row once."""
    given = []

    @sc.Cache("16MiB", exact=exact).memoize_rows("rows")
    def same(rows):
        given.append(rows)
        return rows

    for rows in SELECTIONS:
        result, expected = same(take(value, rows)), take(value, rows)
        assert type(result) is type(expected)
        assert_same(result, expected)
    assert len(given) == 2
    assert_same(given[1], take(value, [1, 3]))
    check_join(value, take, assert_same)


def check_join(value, take, assert_same):
    """The rows of two callers reach a batched function as they would from one."""
    given = []

    @sc.Cache("16MiB").memoize_rows("rows", batch=sc.Batching(max_wait=0))
    async def same(rows):
        given.append(rows)
        return rows

    async def main():
        return await asyncio.gather(same(take(value, [0, 2])), same(take(value, [1, 3])))

    first, second = asyncio.run(main())
    assert_same(first, take(value, [0, 2]))
    assert_same(second, take(value, [1, 3]))
    assert [type(rows) for rows in given] == [type(first)]
    assert_same(given[0], take(value, [0, 2, 1, 3]))


def check_all_differ(cache, values):
    given = []

    @cache.memoize_rows("rows")
    def number(rows):
        given.append(rows)
        return [len(given)]

    expected = [[n + 1] for n in range(len(values))]
    assert [number(value) for value in values] == expected
    assert [number(value) for value in values] == expected


def polars_frame():
    times = pl.Series([1, None, 3, 4]).cast(pl.Datetime("ns", "Asia/Tokyo"))
    return pl.DataFrame(
        {
            "int": pl.Series([1, None, 3, 4], dtype=pl.Int16),
            "float": [0.5, None, float("nan"), -0.0],
            "bool": [True, None, False, True],
            "str": ["a", None, "", LONG],
            "bytes": [b"a", None, b"", b"\0"],
            "category": pl.Series(["b", None, "a", "c"], dtype=pl.Categorical),
            "enum": pl.Series(["y", "x", None, "z"], dtype=pl.Enum(["y", "x", "z"])),
            "time": times,
            "date": [dt.date(2024, 1, 1), None, dt.date(1, 1, 1), dt.date(2024, 1, 2)],
            "clock": [dt.time(1), None, dt.time(2), dt.time(3)],
            "decimal": [Decimal("1.50"), None, Decimal("0.00"), Decimal("2.25")],
            "list": [[1, None], None, [], [2]],
            "array": pl.Series(np.arange(8, dtype=np.float32).reshape(4, 2)),
            "struct": [{"a": 1}, None, {"a": None}, {"a": 2}],
            "null": [None] * 4,
            "*": [1, 2, 3, 4],  # names that polars reads as patterns
            "^a$": pl.Series(["b", None, "a", "c"], dtype=pl.Categorical),
            "^b$": times,
        }
    )


@pytest.mark.parametrize("exact", [False, True])
def test_polars_frame_is_split_and_rebuilt(exact):
    def assert_same(result, expected):
        assert result.schema == expected.schema
        assert result.equals(expected)

    check_round_trip(polars_frame(), lambda frame, rows: frame[rows], assert_same, exact)


@pytest.mark.parametrize("column", ["str", "category", "enum", "time", "array", "struct"])
def test_polars_series_is_split_and_rebuilt(column):
    def assert_same(result, expected):
        assert_frame_equal(result.to_frame(), expected.to_frame(), check_exact=True)

    check_round_trip(polars_frame()[column], lambda series, rows: series[rows], assert_same)


def test_polars_rows_that_differ_in_one_quiet_way_do_not_share_an_answer(cache):
    def one(value, dtype):
        return pl.DataFrame({"a": pl.Series([value], dtype=dtype)})

    numbers = (pl.Int64, pl.UInt64, pl.Int128, pl.Float64, pl.Duration("us"), pl.Datetime("us"))
    times = (pl.Datetime("ns"), pl.Datetime("us", "UTC"), pl.Datetime("us", "Asia/Tokyo"))
    texts = (pl.String, pl.Categorical, pl.Enum(["x"]), pl.Enum(["x", "y"]), pl.Enum(["y", "x"]))
    check_all_differ(
        cache,
        [
            pl.DataFrame({"a": [1], "b": [2]}),
            pl.DataFrame({"b": [2], "a": [1]}),
            pl.DataFrame({"b": [1], "a": [2]}),
            pl.DataFrame({"a": [1], "b": [2]}).to_struct(),
            pl.Series("a", [0]),
            pl.Series("b", [0]),
            *(one(0, dtype) for dtype in (*numbers, *times)),
            *(one("x", dtype) for dtype in texts),
            *(one(value, pl.Categorical) for value in ("y", None)),
            *(one([value], pl.List(pl.Categorical)) for value in ("x", "y")),
            *(one(value, pl.Float64) for value in (None, float("nan"), -0.0)),
            *(one(value, pl.String) for value in (None, "", LONG, LONG + "s")),
            *(one(value, pl.List(pl.Int8)) for value in (None, [], [None], [0])),
            *(one(value, pl.Object) for value in ((1,), (2,))),
        ],
    )


def arrow_table():
    arrays = {
        "int": pa.array([1, None, 3, 4], pa.int8()),
        "bool": pa.array([True, None, False, True]),
        "str": pa.array(["a", None, "", LONG]),
        "large": pa.array(["a", None, "", LONG], pa.large_string()),
        "time": pa.array([1, None, 3, 4], pa.timestamp("ns", "Asia/Tokyo")),
        "decimal": pa.array([Decimal("1.5"), None, 0, 2], pa.decimal128(5, 2)),
        "category": pa.array(["b", None, "a", "c"]).dictionary_encode(),
        "list": pa.array([[1.5], None, [], [2, 3]], pa.list_(pa.float32())),
        "fixed": pa.array([[1, 2], None, [3, 4], [5, None]], pa.list_(pa.int8(), 2)),
        "struct": pa.array([{"a": 1}, None, {"a": None}, {"a": 2}]),
        "map": pa.array([[("k", 1)], None, [], [("j", 2)]], pa.map_(pa.string(), pa.int8())),
        "null": pa.nulls(4),
    }
    return pa.table(arrays, metadata={"unit": "m"})


@pytest.mark.parametrize(
    "convert",
    [
        lambda table: table,
        lambda table: pa.concat_tables([table[:1], table[1:]]),
        lambda table: table.to_batches()[0],
        lambda table: table["category"],
        lambda table: table["list"].chunk(0),
    ],
)
def test_arrow_data_is_split_and_rebuilt(convert):
    def assert_same(result, expected):
        assert result.equals(expected)
        if hasattr(expected, "schema"):
            assert result.schema.equals(expected.schema, check_metadata=True)

    check_round_trip(convert(arrow_table()), lambda value, rows: value.take(rows), assert_same)


def test_arrow_key_ignores_slices_and_chunks(cache):
    table = arrow_table()
    position = cache.memoize_rows("table")(lambda table: list(range(len(table))))
    position(table)
    assert position(pa.concat_tables([table[3:], table[:0], table[1:3]])) == [3, 1, 2]
    for name in ("str", "category", "list", "fixed", "struct", "map"):
        position(table[name])
        assert position(table[name][2:]) == [2, 3]


def test_arrow_table_from_pandas_hits_whatever_its_length(cache):
    same = cache.memoize_rows("table")(lambda table: table)
    same(pa.Table.from_pandas(pd.DataFrame({"a": [1, 2, 3]})))
    result = same(pa.Table.from_pandas(pd.DataFrame({"a": [3, 1]})))
    assert result.to_pandas().to_dict() == {"a": {0: 3, 1: 1}}
    assert same.cache_info().hits == 2


def test_arrow_rows_that_differ_in_one_quiet_way_do_not_share_an_answer(cache):
    def category(code, names, ordered=False):
        return pa.DictionaryArray.from_arrays(pa.array([code], pa.int8()), names, ordered=ordered)

    times = (pa.timestamp("s"), pa.timestamp("ns"), pa.timestamp("s", "UTC"), pa.duration("s"))
    table = pa.table({"a": [1], "b": [2]})
    check_all_differ(
        cache,
        [
            table,
            table.to_batches()[0],
            table.select(["b", "a"]),
            table.rename_columns(["b", "a"]),
            table.replace_schema_metadata({"unit": "m"}),
            table.cast(pa.schema([pa.field("a", pa.int64(), False), ("b", pa.int64())])),
            pa.chunked_array([[0]]),
            *(pa.array([0], kind) for kind in (pa.int64(), pa.uint64(), pa.float64(), *times)),
            *(pa.array([value], pa.float64()) for value in (None, float("nan"), -0.0)),
            *(pa.array([value], pa.string()) for value in (None, "")),
            *(pa.array([value], pa.string_view()) for value in ("", LONG, LONG + "s")),
            *(pa.array([v], pa.list_view(pa.int8())) for v in (None, [], [None], [0], [0, 0])),
            *(pa.array([value], pa.struct({"a": pa.int8()})) for value in (None, {"a": None})),
            pa.array([b"0" * 16], pa.binary(16)),
            pa.array([b"0" * 16], pa.uuid()),
            category(0, ["x"]),
            category(0, ["x"], ordered=True),
            category(0, ["x", "y"]),
            category(1, ["x", "y"]),
            category(1, ["y", "x"]),
            category(None, ["x"]),
        ],
    )


def test_arrow_type_without_rows_of_its_own_is_refused(cache):
    union = pa.UnionArray.from_sparse(pa.array([0], pa.int8()), [pa.array([1])])
    with pytest.raises(TypeError, match="cannot cache rows: a union"):
        cache.memoize_rows("rows")(lambda rows: rows)(union)


@pytest.mark.parametrize("cls", [sparse.csr_matrix, sparse.csr_array])
def test_csr_is_split_and_rebuilt(cls):
    def assert_same(result, expected):
        assert result.shape == expected.shape
        for name in ("indptr", "indices", "data"):
            np.testing.assert_array_equal(
                *(getattr(m, name) for m in (result, expected)), strict=True
            )

    data = np.array([1, 0, 3, 4], np.float32)  # with a stored zero, and a row that is not sorted
    matrix = cls((data, [2, 0, 1, 4], [0, 2, 2, 3, 4]), shape=(4, 5))
    check_round_trip(matrix, lambda matrix, rows: matrix[rows], assert_same)


def test_csr_rows_that_differ_in_one_quiet_way_do_not_share_an_answer(cache):
    def row(data, indices, width=3, cls=sparse.csr_array):
        return cls((np.array(data), indices, [0, len(data)]), shape=(1, width))

    check_all_differ(
        cache,
        [
            row([1], [0]),
            row([1], [1]),
            row([1.0], [0]),
            row([1], [0], width=4),
            row([1], [0], cls=sparse.csr_matrix),
            row([1, 0], [0, 1]),
            row([0, 1], [1, 0]),
            np.array([[1, 0, 0]]),
        ],
    )


def test_other_sparse_formats_are_refused(cache):
    with pytest.raises(TypeError, match=r"csc_array.*CSR"):
        cache.memoize_rows("rows")(lambda rows: rows)(sparse.csc_array(np.eye(2)))


@pytest.mark.parametrize("cls", [np.ndarray, np.recarray])
def test_structured_array_is_split_and_rebuilt(cls):
    def assert_same(result, expected):
        assert result.dtype == expected.dtype
        np.testing.assert_array_equal(result, expected)

    fields = [("id", "i1"), ("point", "f8", (2,)), ("name", "U5"), ("in", [("t", "M8[s]")])]
    rows = [(n, (n, 0.5), "x" * n, (n,)) for n in range(4)]
    array = np.array(rows, np.dtype(fields, align=True)).view(cls)
    check_round_trip(array, lambda array, rows: array[rows], assert_same)


def test_structured_rows_that_differ_in_one_quiet_way_do_not_share_an_answer(cache):
    fields = [("a", "i1"), ("b", "i4")]
    kinds = [fields, fields[::-1], [("a", "u1"), ("b", "i4")], np.dtype(fields, align=True)]
    arrays = [np.zeros(1, kind) for kind in kinds]
    check_all_differ(cache, [*arrays, arrays[0].view(np.recarray), np.ones(1, fields)])

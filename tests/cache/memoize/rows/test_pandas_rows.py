"""`memoize_rows` on pandas' frames and series."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal, assert_series_equal

import servecore as sc

COLORS = pd.CategoricalDtype(["red", "green", "blue"])
PYTHON_STRINGS = pd.StringDtype("python")


def every_dtype():
    times = pd.to_datetime([1, 2, None, 4], unit="ns")
    return pd.DataFrame(
        {
            "int": [1, 2, 3, 4],
            "float": np.array([0.5, np.nan, -0.0, 0.0], np.float32),
            "bool": [True, False, True, True],
            "str": ["a", "", None, "é" * 2000],
            "python": pd.array(["a", None, "", "d"], PYTHON_STRINGS),
            "object": pd.Series(["a", "b", "c", "d"], dtype=object),
            "mixed": [1, "1", None, [1.0]],
            "category": pd.Categorical(["red", None, "blue", "red"], dtype=COLORS),
            "cut": pd.cut([1, 2, 3, 4], [0, 2, 4]),
            "Int": pd.array([1, None, 0, 2**62 + 1], "Int64"),
            "Float": pd.array([1.5, None, 0, 3], "Float32"),
            "boolean": pd.array([True, None, False, True], "boolean"),
            "time": times,
            "zoned": times.tz_localize("UTC").tz_convert("Europe/Paris"),
            "delta": pd.to_timedelta([1, 2, None, 4], unit="s"),
            "period": pd.period_range("2024-01", periods=4, freq="M"),
            "arrow": pd.array([[1], None, [], [None]], pd.ArrowDtype(pa.list_(pa.int8()))),
        }
    )


def memoized(cache, function, **options):
    """Return the memoized function, and the list of the frames that it is given."""
    given = []

    def record(frame):
        given.append(frame)
        return function(frame)

    return cache.memoize_rows("frame", **options)(record), given


@pytest.mark.parametrize("exact", [False, True])
def test_every_dtype_is_split_and_rebuilt(exact):
    frame = every_dtype().set_axis(list("wxyz"))
    same, given = memoized(sc.Cache("16MiB", exact=exact), lambda frame: frame.copy())
    for rows in ([2, 0], [0, 1, 2, 3], [3, 3, 1], [2]):
        assert_frame_equal(same(frame.iloc[rows]), frame.iloc[rows], check_exact=True)
    assert len(given) == 2
    assert_frame_equal(given[1], frame.iloc[[1, 3]])


@pytest.mark.parametrize("column", ["float", "object", "category", "zoned", "str"])
def test_series_is_split_and_rebuilt(cache, column):
    series = every_dtype()[column]
    same, given = memoized(cache, lambda series: series)
    same(series)
    assert_series_equal(same(series[::-1]), series[::-1], check_exact=True)
    assert len(given) == 1


def one(*values, dtype=None):
    return pd.DataFrame({"a": pd.array(list(values), dtype)})


def with_attrs(frame):
    frame.attrs["unit"] = "m"
    return frame


DIFFERENT = [
    pd.DataFrame({"a": [1], "b": [2]}),
    pd.DataFrame({"b": [2], "a": [1]}),
    pd.DataFrame({"b": [1], "a": [2]}),
    pd.DataFrame({"a": [1], "b": [2]}).rename_axis(columns="feature"),
    with_attrs(pd.DataFrame({"a": [1], "b": [2]})),
    pd.DataFrame([[1, 2]]),
    pd.DataFrame({"a": ["ab"], "b": ["c"]}),
    pd.DataFrame({"a": ["a"], "b": ["bc"]}),
    pd.DataFrame(index=[0]),
    pd.Series([0], name="a"),
    pd.Series([0], name="b"),
    *(one(0, dtype=dtype) for dtype in ("i8", "u8", "f8", "Int64", "int64[pyarrow]", "M8[s]")),
    *(one(0, dtype=dtype) for dtype in ("M8[ns]", "m8[ns]", "datetime64[ns, UTC]")),
    one(0, dtype="datetime64[ns, UTC]").apply(lambda column: column.dt.tz_convert("Asia/Tokyo")),
    *(one(value, dtype="f8") for value in (-0.0, np.nan)),
    one(None, dtype="Int64"),
    *(one(value, dtype="str") for value in ("", None, "nan")),
    *(one(value, dtype="string") for value in ("", None)),
    *(one(value, dtype=PYTHON_STRINGS) for value in ("", None)),
    *(pd.DataFrame({"a": [value]}, dtype=object) for value in ("", None, np.nan, 0, 0.0, False)),
    *(one(value, dtype=COLORS) for value in ("red", "green", None)),
    one("red", dtype=pd.CategoricalDtype(["red", "blue", "green"])),
    one("red", dtype=pd.CategoricalDtype(["red", "green"])),
    one("red", dtype=pd.CategoricalDtype(["red", "green"], ordered=True)),
]


def test_rows_that_differ_in_one_quiet_way_do_not_share_an_answer(cache):
    number, given = memoized(cache, lambda frame: [len(given)])
    expected = [[n + 1] for n in range(len(DIFFERENT))]
    assert [number(frame) for frame in DIFFERENT] == expected
    assert [number(frame.copy()) for frame in DIFFERENT] == expected


def test_key_ignores_the_index_the_memory_layout_and_what_lies_under_nulls(cache):
    def frame(hidden):
        masked = pd.arrays.IntegerArray(np.array([hidden, 1]), np.array([True, False]))
        return pd.DataFrame({"x": [1.0, 2.0], "y": [3.0, 4.0], "n": masked, "s": ["p", "q"]})

    count, given = memoized(cache, lambda frame: np.arange(len(frame)))
    count(frame(7))
    chunked = pd.concat([frame(8)[:1], frame(9)[1:]]).set_axis(["u", "v"])
    chunked["y"] = chunked["y"].copy()
    assert count(chunked[::-1]).tolist() == [1, 0]
    assert len(given) == 1


INDEXES = [
    pd.RangeIndex(3),
    pd.RangeIndex(3, name="id"),
    pd.RangeIndex(10, 16, 2),
    pd.Index([2, 0, 1]),
    pd.Index(["b", "b", "a"], name="user"),
    pd.date_range("2024", periods=3),
    pd.MultiIndex.from_tuples([(1, "a"), (1, "b"), (0, "a")], names=["n", "s"]),
]


@pytest.mark.parametrize("first", INDEXES, ids=lambda index: type(index).__name__)
@pytest.mark.parametrize("rows", [[0, 1, 2], [1]])
def test_result_has_the_index_that_the_function_would_give(cache, first, rows):
    def function(frame):
        return frame["x"] * 2, pd.DataFrame({"y": frame["x"].to_numpy(), "z": 0})

    cached, given = memoized(cache, function)
    cached(pd.DataFrame({"x": [5, 6, 7]}, index=first).iloc[rows])
    for index in [first, *INDEXES]:
        frame = pd.DataFrame({"x": [7, 5, 6]}, index=index)
        (carried, fresh), expected = cached(frame), function(frame)
        assert_series_equal(carried, expected[0], check_index_type=True)
        assert_frame_equal(fresh, expected[1], check_index_type=True)
    assert sum(map(len, given)) == 3


def test_function_that_aligns_with_a_default_index_still_can(cache):
    cached, _ = memoized(cache, lambda frame: frame.assign(y=pd.Series(frame["x"].to_numpy())))
    cached(pd.DataFrame({"x": [1]}))
    assert cached(pd.DataFrame({"x": [1, 2, 3]}))["y"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("index", [None, [7, 8, 9], [0, 0, 0]])
@pytest.mark.parametrize(
    "function",
    [
        lambda frame: frame.sort_values("x"),
        lambda frame: frame[frame["x"] > 1],
        lambda frame: frame.set_index("x", drop=False),
    ],
)
def test_output_that_was_sorted_filtered_or_relabelled_is_refused(cache, function, index):
    cached, _ = memoized(cache, function)
    with pytest.raises(ValueError, match="index is neither"):
        cached(pd.DataFrame({"x": [3, 1, 2]}, index=index))
    assert len(cache) == 0


def test_arguments_with_different_indexes_are_refused(cache):
    add = cache.memoize_rows("left", "right")(lambda left, right: left + right)
    series = pd.Series([1, 2], index=["a", "b"])
    assert_series_equal(add(series, series), series * 2)
    with pytest.raises(ValueError, match="left and right have different indexes"):
        add(series, series[::-1])


@pytest.mark.parametrize(
    "function",
    [
        lambda frame: frame["x"].astype("category"),
        lambda frame: frame["x"].map({"a": 1}),  # floats, once a value is missing
        pd.get_dummies,
    ],
)
def test_dtype_that_depends_on_the_batch_is_an_error(cache, function):
    cached, _ = memoized(cache, function)
    cached(pd.DataFrame({"x": ["a"]}))
    with pytest.raises(ValueError, match="fixed dtypes"):
        cached(pd.DataFrame({"x": ["a", "b"]}))


def test_unsupported_column_is_named(cache):
    cached, _ = memoized(cache, lambda frame: pytest.fail("must not run"))
    with pytest.raises(TypeError, match=r'frame\["bad"\]\[1\]'):
        cached(pd.DataFrame({"good": [1, 2], "bad": [None, object()]}))
    with pytest.raises(TypeError, match=r"frame.*Sparse"):
        cached(one(1, dtype="Sparse[int]"))


def test_audit_passes_rows_that_are_alone_and_finds_those_that_are_not(cache):
    frame = every_dtype()
    same, _ = memoized(cache, lambda frame: frame, audit=1)
    same(frame[1:])
    same(frame)
    assert same.cache_info().mismatches == 0
    assert same.cache_info().audits == 3
    centred, _ = memoized(cache, lambda frame: frame["int"] - frame["int"].mean(), audit=1)
    centred(frame)
    with pytest.warns(sc.AuditWarning):
        centred(frame[:2])

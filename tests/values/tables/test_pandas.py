"""pandas objects as values."""

import datetime
import decimal
import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from codec_checks import Node, colliding, mutants, put_together, take_apart

import servecore as sc
from servecore import _core

DAYS = pd.date_range("2024-03-30", periods=3)
PAIRS = pd.MultiIndex.from_product([range(2), ["x", "y"]])
TEXTS = ["a", None, "é"]


def frame(**options):
    return pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 0.0, np.nan]}, **options)


def changed(value, **attributes):
    for name, attribute in attributes.items():
        setattr(value, name, attribute)
    return value


ARRAYS = {
    **{
        dtype: pd.Series([1, 0, 3], dtype=dtype).array
        for dtype in ("int64", "int32", "float64", "float16", "complex128", "object", "Int64")
    },
    **{
        dtype: pd.array([1, None, 0], dtype=dtype)
        for dtype in ("UInt8", "Float64", "boolean", "double[pyarrow]", "m8[s]", "m8[ns]")
    },
    **{
        f"object with {missing!r}": pd.Series(["a", missing, "é"], dtype=object).array
        for missing in (None, np.nan, pd.NA, pd.NaT, "None", decimal.Decimal("NaN"))
    },
    **{
        f"{storage} text with {missing}": pd.array(TEXTS, pd.StringDtype(storage, missing))
        for storage in ("python", "pyarrow")
        for missing in (np.nan, pd.NA)
    },
    "arrow text": pd.array(TEXTS, pd.ArrowDtype(pa.large_string())),
    "arrow lists": pd.array([[1], None, []], pd.ArrowDtype(pa.list_(pa.int8()))),
    "negative zero": pd.Series([1, -0.0, 3]).array,
    "nan that is not NA": pd.arrays.FloatingArray(np.array([1, np.nan, 0]), np.zeros(3, bool)),
    "categories": pd.Categorical(TEXTS),
    "ordered categories": pd.Categorical(TEXTS, ordered=True),
    "reversed categories": pd.Categorical(TEXTS, ["é", "a"]),
    "unused category": pd.Categorical(TEXTS, ["a", "é", "z"]),
    "range of categories": pd.Categorical([0, 1, 1], pd.RangeIndex(2)),
    "bins": pd.cut([1, 5, 9], 2),
    "days": DAYS.array,
    "days in seconds": DAYS.as_unit("s").array,
    "days with NaT": DAYS.insert(0, pd.NaT)[:3].array,
    "UTC": DAYS.tz_localize("UTC").array,
    "Paris": DAYS.tz_localize("UTC").tz_convert("Europe/Paris").array,
    "daily": DAYS.to_period("D").array,
    "every second day": DAYS.to_period("2D").array,
    "intervals": pd.interval_range(0, 3).array,
    "left-closed intervals": pd.interval_range(0, 3, closed="left").array,
    "intervals of time": pd.interval_range(pd.Timestamp(0, tz="UTC"), periods=3).array,
    "sparse": pd.arrays.SparseArray([1, 0, 3]),
    "sparse blocks": pd.arrays.SparseArray([1, 0, 3], kind="block"),
    "other fill value": pd.arrays.SparseArray([1, 0, 3], fill_value=3),
    "sparse floats": pd.arrays.SparseArray([1, np.nan, 3]),
}
INDEXES = {
    "shifted": pd.RangeIndex(1, 4),
    "named": pd.RangeIndex(3, name="id"),
    "not a range": pd.Index([0, 1, 2]),
    "objects": pd.Index([0, 1, 2], dtype=object),
    "duplicates": pd.Index([0, 1, 1]),
    "nullable": pd.Index([0, 1, 2], dtype="Int64"),
    "texts": pd.Index(TEXTS),
    "object texts": pd.Index(TEXTS, dtype=object),
    "object times": DAYS.astype(object),
    "freq": DAYS,
    "no freq": pd.DatetimeIndex(DAYS, freq=None),
    "24 hours": pd.DatetimeIndex(DAYS, freq="24h"),
    "over a clock change": DAYS.tz_localize("Europe/Paris"),
    "business days": pd.bdate_range("2024-01-01", periods=3, freq="C", holidays=["2024-01-02"]),
    "spans": pd.timedelta_range(0, periods=3, freq="h"),
    "periods": DAYS.to_period("M"),
    "intervals": pd.interval_range(0, 3),
    "categories": pd.CategoricalIndex(TEXTS),
    "levels": PAIRS[:3],
    "named levels": PAIRS[:3].set_names(["n", None]),
    "unused level": PAIRS[:3].set_levels(["x", "y", "z"], level=1),
    "tuples": PAIRS[:3].to_flat_index(),
    "nan in a level": frame().groupby(["a", "b"], dropna=False).size().index,
}
SCALARS = [
    *(pd.NA, pd.NaT, pd.Timedelta(1, "s"), pd.Timedelta(10**9), datetime.timedelta(seconds=1)),
    *(pd.Timestamp("2024"), pd.Timestamp("2024").as_unit("ns"), datetime.datetime(2024, 1, 1)),
    *(pd.Timestamp("2024", tz="UTC"), pd.Timestamp(1), pd.Timestamp("2024").replace(fold=1)),
    *(
        pd.Timestamp(datetime.datetime(2024, 10, 27, 2, 30), tz="Europe/Paris", fold=fold)
        for fold in (0, 1)
    ),
    *(pd.Period("2024", "Y"), pd.Period("2024", "Y-JUN"), pd.Interval(0, 1), pd.Interval(0.0, 1.0)),
    *(pd.offsets.Week(), pd.offsets.Week(weekday=1), pd.offsets.Week(normalize=True)),
    *(pd.DateOffset(months=1), pd.offsets.BusinessHour(), pd.offsets.CDay()),
    pd.offsets.CDay(calendar=np.busdaycalendar("1100000")),
    *(pd.CategoricalDtype(), pd.IntervalDtype()),
]
VALUES = {
    **{f"array of {name}": array for name, array in ARRAYS.items()},
    **{f"series of {name}": pd.Series(array, dtype=array.dtype) for name, array in ARRAYS.items()},
    **{f"index of {name}": frame(index=index) for name, index in INDEXES.items()},
    **{f"scalar {number}": scalar for number, scalar in enumerate(SCALARS)},
    "frame": frame(),
    "reordered": frame()[["b", "a"]],
    "duplicate columns": changed(frame(), columns=["a", "a"]),
    "levels of columns": changed(frame(), columns=PAIRS[:2]),
    "named columns": frame().rename_axis(columns="features"),
    "attrs": changed(frame(), attrs={"unit": "m"}),
    "flags": frame().set_flags(allows_duplicate_labels=False),
    "no rows": frame()[:0],
    "no columns": frame()[[]],
    "named series": pd.Series([1, 0, 3], name=("a", 1)),
    "series with attrs": changed(pd.Series([1, 0, 3]), attrs={"unit": "m"}),
}
VALUES["every column"] = pd.DataFrame({name: VALUES[f"series of {name}"] for name in ARRAYS})


def assert_equal(actual, expected):
    assert type(actual) is type(expected)
    strict = {"check_exact": True, "check_index_type": True}
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(actual, expected, check_column_type=True, **strict)
    elif isinstance(expected, pd.Series):
        pd.testing.assert_series_equal(actual, expected, **strict)
    elif isinstance(expected, pd.api.extensions.ExtensionArray):
        assert actual.dtype == expected.dtype
        assert repr(list(actual)) == repr(list(expected))
    else:
        assert actual is expected or actual == expected
        assert repr(actual) == repr(expected)
    assert getattr(actual, "attrs", None) == getattr(expected, "attrs", None)


def test_values_that_differ_have_different_keys(cache):
    assert colliding(cache, VALUES) == []


@pytest.mark.parametrize("name", VALUES)
def test_hit_equals_the_original(round_trip, name):
    hit = round_trip(VALUES[name])
    assert_equal(hit, VALUES[name])
    assert _core.encode(hit) == _core.encode(VALUES[name])


def test_dtypes_are_values(round_trip):
    dtypes = VALUES["every column"].dtypes
    pd.testing.assert_series_equal(round_trip(dtypes), dtypes)


def test_layout_in_memory_is_not_in_the_key(share_an_entry):
    numbers = np.arange(12.0).reshape(4, 3)
    by_column = pd.concat([pd.Series(column) for column in numbers.T], axis=1)
    assert share_an_entry(pd.DataFrame(numbers, copy=False), by_column)
    whole = pd.DataFrame({"text": ["a", "b", None, "d"], "n": pd.array([1, 2, None, 4])})
    part = pd.DataFrame({"text": ["b", None], "n": pd.array([2, None])}, index=range(1, 3))
    assert share_an_entry(whole[1:3], part)
    assert share_an_entry(pd.concat([whole[:2], whole[2:]]), whole)
    hiding = pd.arrays.IntegerArray(np.array([2, 7]), np.array([False, True]))
    assert share_an_entry(hiding, pd.array([2, None]))


def test_using_a_frame_keeps_its_key(cache):
    used = VALUES["every column"].drop(columns="float16").set_axis(INDEXES["levels"])
    key = cache.key(used, model="m")
    used.loc[0], used.columns.str, repr(used), used.index.is_monotonic_increasing
    assert cache.key(used, model="m") == key


def test_value_from_another_process_or_a_file_has_the_same_key(cache, tmp_path):
    for name, value in VALUES.items():
        if isinstance(value, pd.DataFrame | pd.Series):
            copied = pickle.loads(pickle.dumps(value))
            assert cache.key(copied, model="m") == cache.key(value, model="m"), name
    original = frame().assign(text=TEXTS, day=DAYS, kind=pd.Categorical(TEXTS))
    original.to_parquet(tmp_path / "frame.parquet")
    loaded = pd.read_parquet(tmp_path / "frame.parquet")
    assert cache.key(loaded, model="m") == cache.key(original, model="m")


def test_writing_to_a_borrowed_hit_leaves_the_entry_alone(cache):
    key, original = cache.key(1, model="m"), pd.DataFrame({"a": np.arange(5000.0)})
    cache.put(key, original)
    hit = cache.get(key, copy=False)
    hit.iloc[0, 0] = -1
    assert_equal(cache.get(key), original)


class Tagged(pd.DataFrame):
    _metadata = ("crs",)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (Tagged({"a": [1]}), "Tagged is a subclass of pandas' DataFrame"),
        (changed(frame(), tenant="a"), "the attribute 'tenant'"),
        (changed(pd.Index([1]), tenant="a"), "the attribute 'tenant'"),
        (frame().assign(c=[1, object(), 2]), r"request.arrays\[2\].*object is not a supported"),
        (frame(index=ARRAYS["arrow lists"]), "reset_index"),
    ],
)
def test_state_that_would_be_lost_is_refused(cache, value, reason):
    with pytest.raises(TypeError, match=reason):
        cache.key(value, model="m")


def test_registered_subclass_is_stored_as_its_functions_say(round_trip):
    class Own(pd.DataFrame): ...

    sc.register_node(Own, pd.DataFrame, Own)
    assert_equal(round_trip(Own(frame())), Own(frame()))


def test_hostile_children_are_rejected():
    dtype, huge = take_apart(ARRAYS["categories"].dtype), take_apart(pd.RangeIndex(2**40))
    for name, children, problem in [
        ("Categorical", (np.array([2], "i1"), dtype), "out of range"),
        ("CategoricalDtype", ((huge, b""), False), "too long"),
        ("Series", (None, huge, np.zeros(1), {}, True), "wrong length"),
        ("MultiIndex", ([(pd.Index([5]), b"")], [np.array([256])], [None], None), "out of range"),
        ("Timestamp", (np.datetime64(0, "s"), "dateutil/UTC", 0), "expected tzinfo"),
    ]:
        with pytest.raises(ValueError, match=problem):
            put_together(Node(f"pandas.{name}".encode(), children))


@pytest.mark.parametrize("count", [300, pytest.param(5000, marks=pytest.mark.slow)])
def test_damaged_values_are_refused_or_readable(count):
    accepted = list(mutants(VALUES.values(), count))
    assert 0 < len(accepted) < count
    for value in accepted:
        _core.encode(value)
        if isinstance(value, pd.Series | pd.DataFrame) and 0 < len(value) < 100:
            assert len(value.take([0, len(value) - 1])) == 2

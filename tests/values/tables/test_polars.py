"""polars objects as values."""

import datetime
import decimal
import sys

import numpy as np
import polars as pl
import pytest
from codec_checks import Node, colliding, mutants, put_together, take_apart

from servecore import _core

NUMBERS = [1, None, 0, 3]
TEXTS = ["a", None, "", "é"]
PAIRS = [[1, None], None, [3, 4], [5, 6]]
LARGEST = decimal.Decimal("-" + "9" * 36 + ".99")

SERIES = {
    **{
        str(dtype): pl.Series(NUMBERS).cast(dtype)
        for dtype in (
            *(pl.Int64, pl.UInt64, pl.Int8, pl.Int128, pl.Float64, pl.Float32, pl.Boolean),
            *(pl.Date, pl.Time, pl.Duration("ms"), pl.Duration("ns"), pl.Datetime("ms")),
            *(pl.Datetime("ms", "UTC"), pl.Datetime("ms", "Asia/Tokyo")),
            *(pl.Decimal(5, 1), pl.Decimal(6, 1), pl.Decimal(6, 0)),
        )
    },
    **{
        str(dtype): pl.Series(TEXTS).cast(dtype)
        for dtype in (
            *(pl.String, pl.Binary, pl.Categorical, pl.Categorical("colours")),
            *(pl.Enum(["a", "", "é"]), pl.Enum(["é", "", "a"]), pl.Enum(["a", "", "é", "z"])),
        )
    },
    "zero for null": pl.Series([1, 0, 0, 3]),
    "negative zero": pl.Series([1.0, None, -0.0, 3.0]),
    "nan for null": pl.Series([1.0, np.nan, 0.0, 3.0]),
    "extremes": pl.Series([-(2**127), 2**127 - 1, -1, 2**64], dtype=pl.Int128),
    "unsigned extremes": pl.Series([0, 2**128 - 1, 1, 2**64], dtype=pl.UInt128),
    "largest decimal": pl.Series([LARGEST] * 4),
    "nulls": pl.Series([None] * 4),
    "lists": pl.Series(PAIRS),
    "empty list for null": pl.Series([[1, None], [], [3, 4], [5, 6]]),
    "lists split elsewhere": pl.Series([[1], None, [None, 3, 4], [5, 6]]),
    "empty lists": pl.Series([[], [], None, []]),
    "lists of lists": pl.Series([[["a"], [], None], None, [], [[None]]]),
    "lists of categories": pl.Series([["a"], None, [], [None]], dtype=pl.List(pl.Categorical)),
    "lists of dates": pl.Series([[datetime.date(2024, 1, 1)], None, [], [None]]),
    "arrays": pl.Series(PAIRS, dtype=pl.Array(pl.Int64, 2)),
    "arrays of text": pl.Series([["a"], None, [None], ["b"]], dtype=pl.Array(pl.String, 1)),
    "empty arrays": pl.Series([[], None, [], []], dtype=pl.Array(pl.Int64, 0)),
    "matrices": pl.Series(np.arange(24).reshape(4, 2, 3)),
    "structs": pl.Series([{"x": 1, "*": ["a"]}, None, {"x": None, "*": None}, {"x": 2, "*": []}]),
    "struct of nulls": pl.Series([{"x": 1}, {"x": None}, None, None]),
    "null struct": pl.Series([{"x": 1}, None, None, None]),
    "empty structs": pl.Series([{}, None, {}, {}], dtype=pl.Struct([])),
    "lists of structs": pl.Series([[{"x": 1}, None], None, [], [{"x": None}]]),
    "maps": pl.Series([{"a": 1}, None, {}, {"b": None}], dtype=pl.Map(pl.String, pl.Int8)),
    "ascending": pl.Series([1, 2, 3, 4]),
    "flagged": pl.Series([1, 2, 3, 4]).sort(),
    "flagged descending": pl.Series(NUMBERS).sort(descending=True),
}
FRAME = pl.DataFrame({"a": NUMBERS, "": TEXTS})
VALUES = SERIES | {
    "named": pl.Series("^a.*$", NUMBERS),
    "frame": FRAME,
    "reordered": FRAME.select("", "a"),
    "no rows": FRAME.clear(),
    "no columns": FRAME.drop("a", ""),
    "nothing": pl.DataFrame(),
    "every column": pl.DataFrame(SERIES),
    "schema": FRAME.schema,
    "dtype": pl.List(pl.Int8()),
    "dtype class": pl.List,
}


def describe(value):
    if isinstance(value, pl.DataFrame):
        return value.shape, [describe(column) for column in value]
    if isinstance(value, pl.Series):
        return value.name, value.dtype, repr(value.to_list())
    return type(value), value


def test_values_that_differ_have_different_keys(cache):
    assert colliding(cache, VALUES) == []


@pytest.mark.parametrize("name", VALUES)
def test_hit_equals_the_original(round_trip, name):
    hit = round_trip(VALUES[name], copy=False)
    assert describe(hit) == describe(VALUES[name])
    assert _core.encode(hit) == _core.encode(VALUES[name])


def test_slices_and_chunks_are_not_in_the_key(round_trip, share_an_entry):
    whole = VALUES["every column"].drop("flagged", "flagged descending")
    assert share_an_entry(pl.concat([whole[:2], whole[2:]], rechunk=False), whole)
    assert share_an_entry(whole[1:3], whole[[3, 2, 1]][[2, 1]])
    for part in whole[1:3], whole[1:2], whole[:0]:
        assert describe(round_trip(part)) == describe(part)


def test_codes_of_a_categorical_are_in_the_key(cache):
    def key(order):
        known = pl.Series(order, dtype=pl.Categorical("reused"))
        return cache.key(known[order.index("a") :][:1], model="m")

    assert key(["a", "b"]) == key(["a", "c"]) != key(["b", "a"])


class Tagged(pl.DataFrame): ...


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (FRAME.lazy(), r"Use collect\(\)"),
        (Tagged({"a": [1]}), "subclass of polars' DataFrame"),
        (pl.DataFrame({"a": [object()]}), r"columns\[0\].dtype: the polars dtype Object"),
        (pl.Series([1]).ext.to(pl.Extension("unit", pl.Int64)), "the polars dtype Extension"),
    ],
)
def test_state_that_would_be_lost_is_refused(cache, value, reason):
    with pytest.raises(TypeError, match=reason):
        cache.key(value, model="m")


def test_false_sorted_flag_is_never_restored():
    with pytest.raises(ValueError, match="flagged as sorted"):
        _core.decode(_core.encode(pl.Series([2, 1, 3]).set_sorted()))


def test_hostile_lengths_are_rejected():
    lists = np.ones(1, bool), (np.array([2**40]), (None, np.zeros(1, int)))
    with pytest.raises(ValueError, match="out of range"):
        put_together(Node(b"polars.Series", ("", take_apart(pl.List(pl.Int64())), lists, 0)))


@pytest.mark.slow
def test_pyarrow_is_not_needed(run_python):
    script = f"""
        import runpy, sys
        sys.path[:], sys.modules["pyarrow"] = {sys.path!r}, None
        from servecore import _core
        tests = runpy.run_path({__file__!r})
        describe, frame = tests["describe"], tests["VALUES"]["every column"]
        print(describe(_core.decode(_core.encode(frame))) == describe(frame))
    """
    assert run_python(script) == "True"


@pytest.mark.parametrize("count", [200, pytest.param(3000, marks=pytest.mark.slow)])
def test_damaged_values_are_refused_or_readable(count):
    accepted = list(mutants([*SERIES.values(), FRAME, FRAME.schema], count))
    assert 0 < len(accepted) < count
    for value in accepted:
        _core.encode(value)

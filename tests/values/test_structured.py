"""Structured arrays, and object arrays of supported values."""

import itertools
from decimal import Decimal

import numpy as np
import pytest

from servecore.cache.memoize.compare import is_close

PAIR = [("a", "i1"), ("b", "i4")]


def objects(*elements):
    return np.fromiter(elements, object, len(elements))


def records(dtype):
    return np.frombuffer(bytes(range(40)), dtype, 2).copy()


ARRAYS = {
    "fields": records(PAIR),
    "renamed": records([("a", "i1"), ("c", "i4")]),
    "unsigned": records([("a", "u1"), ("b", "i4")]),
    "big-endian": records([("a", "i1"), ("b", ">i4")]),
    "titled": records([(("title", "a"), "i1"), ("b", "i4")]),
    "aligned": records(np.dtype(PAIR, align=True)),
    "padded": records({"names": ["a", "b"], "formats": ["i1", "i4"], "offsets": [0, 4]}),
    "nested": records([("a", PAIR)]),
    "subarray": records([("a", "i1"), ("b", "i4", (1,))]),
    "raw": records("V5"),
    "reversed": records(PAIR)[::-1],
    "record array": records(PAIR).view(np.recarray),
    "scalar": records(PAIR)[0],
    "record": records(PAIR).view(np.recarray)[0],
    "no axes": records(PAIR)[:1].reshape(()),
    "object field": np.array([(1, [2])], [("a", "i1"), ("b", "O")]),
    "other object field": np.array([(1, (2,))], [("a", "i1"), ("b", "O")]),
    "scalar with an object": np.array([(1, [2])], [("a", "i1"), ("b", "O")])[0],
    "ints": objects(1, 2),
    "int and float": objects(1, 2.0),
    "decimal": objects(1, Decimal(2)),
    "column": objects(1, 2).reshape(2, 1),
    "lists": objects([1], [2]),
    "arrays": objects(np.ones(1), np.ones(2)),
    "missing": objects(None, float("nan")),
}


def test_arrays_that_differ_quietly_have_their_own_keys(share_an_entry):
    for first, second in itertools.combinations(ARRAYS, 2):
        assert not share_an_entry(ARRAYS[first], ARRAYS[second]), (first, second)


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("name", ARRAYS)
def test_array_comes_back_exactly(round_trip, name, copy):
    array, hit = ARRAYS[name], round_trip(ARRAYS[name], copy=copy)
    assert (type(hit), hit.shape, repr(hit.dtype)) == (type(array), array.shape, repr(array.dtype))
    assert repr(hit) == repr(array)


def test_renaming_the_fields_of_one_hit_leaves_the_next(round_trip):
    round_trip(records(PAIR)).dtype.names = "x", "y"
    assert round_trip(records(PAIR)).dtype.names == ("a", "b")


def test_renaming_fields_in_place_changes_the_key(cache):
    array = records(PAIR)
    key = cache.key(array, model="m")
    array.dtype.names = "x", "y"
    assert cache.key(array, model="m") != key


@pytest.mark.parametrize("name", ["fields", "aligned", "decimal", "lists", "arrays", "missing"])
def test_array_is_split_into_rows(cache, name):
    array, echo = ARRAYS[name], cache.memoize_rows("xs")(lambda xs: xs)
    echo(array[:1])
    assert repr(echo(array[::-1])) == repr(array[::-1])
    assert cache.stats().hits == 1


@pytest.mark.parametrize("array", [*ARRAYS.values(), np.array([(np.nan,)], [("a", "f8")])])
def test_audit_accepts_an_equal_array(array):
    assert is_close(array, array.copy(), 0, 0)
    assert not is_close(
        array, ARRAYS["renamed" if array is not ARRAYS["renamed"] else "ints"], 0, 0
    )

"""Mistakes around `memoize_rows` raise, say why and store nothing."""

import numpy as np
import pytest


@pytest.fixture(autouse=True)
def no_pin_or_reservation_is_left_behind(cache):
    empty = cache.stats().used_bytes
    yield
    cache.clear()
    assert cache.stats().used_bytes == empty


@pytest.mark.parametrize(
    ("names", "options", "named"),
    [
        ((), {}, "name"),
        (("txets",), {}, "txets"),
        (("texts",), {"mask": "absent"}, "absent"),
        (("texts",), {"ignore": ("texts",)}, "texts"),
        (("texts",), {"audit": 1.5}, "audit"),
        (("texts",), {"audit": -0.1}, "audit"),
        (("texts",), {"ttl": 0}, "ttl"),
    ],
)
def test_bad_option_is_refused_at_decoration(cache, names, options, named):
    with pytest.raises((TypeError, ValueError), match=named):
        cache.memoize_rows(*names, **options)(lambda texts: texts)


@pytest.mark.parametrize(
    "batch", ["one text", b"bytes", 3, np.array(3), {"a", "b"}, ["a", object()]], ids=type
)
def test_argument_that_is_not_a_batch_of_values_is_named(cache, batch):
    function = cache.memoize_rows("texts")(lambda texts: pytest.fail("must not run"))
    with pytest.raises((TypeError, ValueError), match="texts"):
        function(batch)


@pytest.mark.parametrize("count", [0, 2, 4])
def test_arguments_of_unequal_length_are_named(cache, count):
    function = cache.memoize_rows("left", "right")(lambda left, right: pytest.fail("must not run"))
    with pytest.raises(ValueError, match=r"left.*right|right.*left"):
        function(np.zeros(count), ["a", "b", "c"])
    assert len(cache) == 0


@pytest.mark.parametrize(
    ("output", "errors"),
    [
        (np.zeros((1, 2)), ValueError),
        (np.zeros(3), ValueError),
        (["only one"], ValueError),
        ({"right": np.zeros(2), "wrong": [1, 2, 3]}, ValueError),
        ((np.zeros(2), np.array(0.5)), (TypeError, ValueError)),
        ({"rows": np.zeros(2), "loss": 0.5}, (TypeError, ValueError)),
        ("ab", (TypeError, ValueError)),
        (["fine", object()], TypeError),
    ],
)
def test_output_without_one_value_a_row_stores_nothing(cache, output, errors):
    outputs = iter([["held"], output, ["second", "third"]])
    function = cache.memoize_rows("ids")(lambda ids: next(outputs))
    function([1])
    with pytest.raises(errors, match=r"row|response"):
        function([1, 2, 3])
    assert len(cache) == 1
    assert function([1, 2, 3]) == ["held", "second", "third"]


def test_exception_stores_nothing_and_the_next_call_tries_again(cache):
    function = cache.memoize_rows("ids")(lambda ids: [6 // n for n in ids])
    with pytest.raises(ZeroDivisionError):
        function([1, 0])
    assert len(cache) == 0
    assert function([1, 2]) == [6, 3]


@pytest.mark.parametrize("all_hits", [False, True])
@pytest.mark.parametrize(
    ("first", "second", "why"),
    [
        (np.zeros((1, 3)), np.zeros((1, 4)), "shape"),
        (np.zeros((1, 2, 3)), np.zeros((1, 3, 2)), "shape"),
        (np.zeros(1, "f4"), np.zeros(1, "i4"), "dtype"),
        ({"a": np.zeros(1)}, {"b": np.zeros(1)}, "structure"),
        (np.zeros(1), [0.0], "structure"),
    ],
)
def test_rows_that_do_not_fit_together_say_why(cache, first, second, why, all_hits):
    function = cache.memoize_rows("ids")(lambda ids: first if ids == [1] else second)
    function([1])
    if all_hits:
        function([2])
    with pytest.raises(ValueError, match=why):
        function([1, 2])

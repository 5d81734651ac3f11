"""`memoize_rows(key=)`, and the names that `memoize_rows` is given."""

import functools
import pickle

import numpy as np
import pandas as pd
import pytest


class Document:
    def __init__(self, number):
        self.number = number


def numbers(docs, connection=None):
    return [doc.number for doc in docs]


def test_key_stands_for_every_argument(cache):
    given = []

    @cache.memoize_rows("docs", key=lambda scale, docs, log: [(scale, d.number) for d in docs])
    def score(scale, docs, log):
        given.append(numbers(docs))
        return [scale * doc.number for doc in docs]

    assert score(2, [Document(1), Document(2), Document(1)], object()) == [2, 4, 2]
    assert score(2, docs=[Document(3), Document(2)], log=object()) == [6, 4]
    assert score(3, [Document(2)], None) == [6]
    assert given == [[1, 2], [3], [2]]


@pytest.mark.parametrize(
    "key", [lambda frame: frame["id"], lambda frame: frame[["id"]], lambda f: f["id"].to_numpy()]
)
def test_key_may_be_some_of_a_frames_columns(cache, key):
    double = cache.memoize_rows("frame", key=key)(lambda frame: frame["id"] * 2)
    double(pd.DataFrame({"id": [1, 2], "trace": [object(), object()]}))
    result = double(pd.DataFrame({"id": [2, 1], "trace": [object(), object()]}, index=["a", "b"]))
    assert result.to_dict() == {"a": 4, "b": 2}
    assert double.cache_info().hits == 2


def test_key_of_a_method_is_given_self_and_instances_stay_apart(cache):
    class Scaler:
        def __init__(self, scale):
            self.scale = scale

        @cache.memoize_rows("docs", key=lambda self, docs: numbers(docs))
        def run(self, docs):
            return [self.scale * doc.number for doc in docs]

    assert [Scaler(scale).run([Document(1)]) for scale in (2, 3)] == [[2], [3]]


def test_key_with_a_mask_still_knows_the_padded_length(cache):
    @cache.memoize_rows("ids", mask="mask", key=lambda ids, mask: ids[:, 0].tolist())
    def same(ids, mask):
        return ids

    same(np.array([[4, 0]]), np.array([[1, 0]]))
    assert same(np.array([[4, 0, 0]]), np.array([[1, 0, 0]])).tolist() == [[4, 0, 0]]


def test_wrapper_with_a_key_can_be_pickled(cache):
    copy = pickle.loads(pickle.dumps(cache.memoize_rows("docs", key=numbers)(numbers)))
    assert copy([Document(4)], object()) == [4]


@pytest.mark.parametrize(
    ("result", "error", "message"),
    [
        ([1], ValueError, "one tree for each row.*docs has 2 rows"),
        ("ab", TypeError, r"key\(\.\.\.\)"),
        ([1, object()], TypeError, r"key\(\.\.\.\)\[1\]"),
    ],
)
def test_key_without_a_tree_for_each_row_is_an_error(cache, result, error, message):
    function = cache.memoize_rows("docs", key=lambda docs: result)(lambda docs: docs)
    with pytest.raises(error, match=message):
        function([1, 2])


def forwarded(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


@pytest.mark.parametrize(
    "function",
    [
        lambda texts, size=1: texts,
        forwarded(forwarded(lambda texts, size=1: texts)),
        functools.lru_cache(lambda texts, size=1: texts),
        functools.partial(forwarded(lambda model, texts, size=1: texts), None),
        lambda texts, size=1, **options: texts,
    ],
)
def test_wrong_name_is_an_error_at_decoration_that_lists_the_real_ones(cache, function):
    with pytest.raises(ValueError, match=r"'text'.*\['texts', 'size'\]"):
        cache.memoize_rows("text")(function)


def test_wrong_name_that_the_signature_allows_is_an_error_at_the_call(cache):
    function = cache.memoize_rows("sentences")(lambda inputs, **options: inputs)
    with pytest.raises(TypeError, match=r"sentences.*\['inputs'\]"):
        function(["a"])


def test_mask_that_is_neither_an_argument_nor_an_entry_is_an_error_at_the_call(cache):
    function = cache.memoize_rows("ids", mask="attention_mask")(lambda ids: ids)
    with pytest.raises(ValueError, match=r"attention_mask.*\['ids'\]"):
        function(np.ones((1, 2)))

"""`memoize_rows` caches each row of a batch alone."""

import collections
import dataclasses
import inspect
import random
import time

import numpy as np
import pytest

Split = collections.namedtuple("Split", "head tail")


@dataclasses.dataclass
class Embedding:
    vectors: object
    attention: object = None


def vectors(ids):
    return np.array(ids, np.float32).reshape(-1, 1) * np.float32([1, 2, 3])


def tensor(array):
    return pytest.importorskip("torch").from_numpy(np.array(array))


def jax_array(array):
    return pytest.importorskip("jax.numpy").asarray(array)


# Each makes a batch from row numbers, so it also says what any part of that batch must be.
BATCHES = {
    "vector": lambda ids: np.array(ids, np.int16),
    "matrix": vectors,
    "long rows": lambda ids: np.repeat(vectors(ids), 500, axis=1),
    "empty rows": lambda ids: np.zeros((len(ids), 0)),
    "fortran": lambda ids: np.asfortranarray(vectors(ids)),
    "strided": lambda ids: np.repeat(vectors(ids), 2, axis=0)[::2, ::-1],
    "byte-swapped": lambda ids: vectors(ids).astype(">f8"),
    "fixed-width text": lambda ids: np.array(["x" * n for n in ids], "U12"),
    "object array": lambda ids: np.array(["é" * n for n in ids], object),
    "strings": lambda ids: ["word" * n for n in ids],
    "ragged arrays": lambda ids: [np.arange(n) for n in ids],
    "token lists": lambda ids: [list(range(n)) for n in ids],
    "dicts": lambda ids: [{"label": str(n), "score": n / 2} if n else None for n in ids],
    "torch": lambda ids: tensor(vectors(ids)),
    "torch vector": lambda ids: tensor(ids),
    "torch bfloat16": lambda ids: tensor(vectors(ids)).bfloat16(),
    "jax": lambda ids: jax_array(vectors(ids)),
}
INPUTS = {**BATCHES, "tuple": lambda ids: tuple(map(str, ids))}
del INPUTS["empty rows"]
OUTPUTS = {
    **BATCHES,
    "tuple": lambda ids: (vectors(ids), [str(n) for n in ids]),
    "dict": lambda ids: {"z": vectors(ids), "a": {"ids": np.array(ids)}, "absent": None},
    "namedtuple": lambda ids: Split(vectors(ids)[:, 0], vectors(ids)[:, 1:]),
    "dataclass": lambda ids: Embedding((tensor(vectors(ids)), vectors(ids))),
}


@pytest.fixture
def seen():
    """The batches that reached the function."""
    return []


@pytest.fixture
def memoized(cache, seen):
    def memoized(compute=vectors, cache=cache, **options):
        @cache.memoize_rows("batch", **options)
        def function(batch):
            seen.append(batch)
            return compute(batch)

        return function

    return memoized


def test_wrapper_is_a_function_that_looks_like_the_original(cache):
    def embed(texts: list, normalize: bool = True) -> list:
        """Embed each text."""

    wrapper = cache.memoize_rows("texts")(embed)
    assert inspect.isfunction(wrapper)
    assert inspect.signature(wrapper) == inspect.signature(embed)
    assert (wrapper.__name__, wrapper.__doc__) == ("embed", "Embed each text.")
    assert wrapper.__wrapped__ is embed


@pytest.mark.parametrize("kind", INPUTS)
def test_function_gets_the_distinct_missed_rows_in_the_same_container(
    memoized, seen, assert_same, kind
):
    make, answers = INPUTS[kind], iter([["one", "two"], ["five", "zero"]])
    function = memoized(lambda batch: next(answers))
    assert function(make([1, 2])) == ["one", "two"]
    assert function(make([5, 2, 5, 0, 1])) == ["five", "two", "five", "zero", "one"]
    assert_same(seen, [make([1, 2]), make([5, 0])])


@pytest.mark.parametrize("kind", OUTPUTS)
def test_answer_is_what_the_function_would_return_for_the_whole_batch(
    memoized, seen, assert_same, kind
):
    function = memoized(OUTPUTS[kind])
    for batch in ([1, 2, 3], [3, 7, 1, 7, 0], [7, 2, 2], [3], [9, 9, 9]):
        assert_same(function(batch), OUTPUTS[kind](batch))
    assert seen == [[1, 2, 3], [7, 0], [9]]


def test_empty_batch_goes_to_the_function(memoized, seen, assert_same):
    function = memoized()
    function([1])
    assert_same(function([]), np.zeros((0, 3), np.float32))
    assert seen == [[1], []]


def test_each_row_is_one_lookup(cache, memoized):
    function = memoized(model="m")
    function([1, 2, 3])
    function([3, 4, 1, 1])
    stats, info = cache.stats("m"), function.cache_info()
    assert (stats.lookups, stats.hits, stats.misses, stats.entries) == (7, 3, 4, 4)
    assert (info.hits, info.misses) == (3, 4)


def test_several_arguments_are_split_together(cache, seen):
    @cache.memoize_rows("words", "counts")
    def repeat(words, *, counts):
        seen.append((words, counts.tolist()))
        return [word * count for word, count in zip(words, counts, strict=True)]

    repeat(["a", "b"], counts=np.array([1, 2]))
    assert repeat(counts=np.array([2, 2, 1]), words=["a", "b", "a"]) == ["aa", "bb", "a"]
    assert seen[1:] == [(["a"], [2])]


def test_other_arguments_are_part_of_each_rows_key_unless_ignored(cache, seen):
    @cache.memoize_rows("docs", ignore=("trace",))
    def rerank(query, docs, separator=":", trace=None):
        seen.append(docs)
        return [query + separator + doc for doc in docs]

    assert rerank("q", ["a", "b"]) == ["q:a", "q:b"]
    assert rerank("r", ["a"]) == ["r:a"]
    assert rerank("q", ["a"], "/") == ["q/a"]
    assert rerank(docs=["b", "c"], query="q", separator=":", trace=object()) == ["q:b", "q:c"]
    assert seen == [["a", "b"], ["a"], ["a"], ["c"]]


def test_same_row_bytes_in_another_dtype_shape_or_container_miss(memoized, seen):
    function = memoized(lambda batch: [type(batch).__name__])
    row = np.zeros((1, 4), np.int32)
    for batch in (row, row.view(np.float32), row.reshape(1, 2, 2), tensor(row)):
        function(batch)
    assert len(seen) == 4
    assert function(list(row)) == ["list"]


def test_each_caller_and_each_duplicate_row_owns_its_answer(memoized):
    function = memoized(lambda ids: (vectors(ids), [[n] for n in ids]))
    for _ in range(3):
        array, lists = function([1, 1])
        assert (array.tolist(), lists) == ([[1, 2, 3]] * 2, [[1]] * 2)
        array[:] = 0
        lists[0].clear()
        assert lists[1] == [1]


def test_function_that_reorders_its_batch_in_place_stores_the_right_rows(memoized):
    def consume(ids):
        answer = vectors(ids)
        ids.reverse()
        return answer

    function = memoized(consume)
    function([1, 2, 3])
    assert function([1]).tolist() == [[1, 2, 3]]


@pytest.mark.parametrize("width", [1000, 40_000], ids=["batch", "row"])
def test_more_than_the_cache_holds_is_still_answered(memoized, small_cache, seen, width):
    def wide(ids):
        return np.add.outer(ids, np.arange(width))

    function, batch = memoized(wide, small_cache), [*range(60), 0, 59]
    for _ in range(2):
        np.testing.assert_array_equal(function(batch), wide(batch))
    assert len(seen) == 2


@pytest.mark.parametrize("remove", [lambda c: c.evict(100), lambda c: c.clear()])
def test_rows_removed_during_the_call_are_still_answered(
    memoized, small_cache, seen, put_all, remove
):
    def disruptive(ids):
        if len(seen) == 2:
            remove(small_cache)
            put_all(small_cache, range(2000), bytes(100))
        return vectors(ids)

    function = memoized(disruptive, small_cache)
    function([1, 2])
    np.testing.assert_array_equal(function([2, 3, 1]), vectors([2, 3, 1]))
    assert seen == [[1, 2], [3]]


@pytest.mark.slow
def test_random_batches_under_eviction_match_the_plain_function(memoized, small_cache, seen):
    def model(ids):
        return np.add.outer(np.array(ids, int), np.arange(200)), ["x" * n for n in ids]

    rng, function = random.Random(0), memoized(model, small_cache)
    empty = small_cache.stats().used_bytes
    for _ in range(300):
        batch = [int(rng.expovariate(0.01)) for _ in range(rng.randrange(40))]
        seen.clear()
        np.testing.assert_equal(function(batch), model(batch))
        assert len(seen) <= 1
        assert all(len(set(missed)) == len(missed) for missed in seen)
    assert min(small_cache.stats().hits, small_cache.stats().evictions) > 0
    small_cache.clear()
    assert small_cache.stats().used_bytes == empty


@pytest.mark.parametrize(
    ("options", "forget"),
    [
        ({}, lambda cache, function: function.cache_clear()),
        ({"model": "m", "version": 3}, lambda cache, function: cache.invalidate("m", "3")),
        ({"ttl": 0.01}, lambda cache, function: time.sleep(0.03)),
    ],
    ids=["cache_clear", "invalidate", "ttl"],
)
def test_forgotten_rows_are_computed_again(cache, memoized, seen, options, forget):
    function = memoized(**options)
    function([1, 2])
    forget(cache, function)
    function([2, 1])
    assert seen == [[1, 2], [2, 1]]


def test_rows_begun_before_an_invalidation_are_not_kept(cache, memoized):
    function = memoized(lambda ids: cache.invalidate("m") or ids, model="m")
    assert (function([1, 2, 1]), len(cache)) == ([1, 2, 1], 0)


@pytest.mark.parametrize(("version", "expected"), [(None, [3, 6]), (1, [2, 6])])
def test_instances_share_rows_only_under_a_version(cache, version, expected):
    @dataclasses.dataclass
    class Model:
        factor: int

        @cache.memoize_rows("ids", version=version)
        def scale(self, ids):
            return [n * self.factor for n in ids]

    Model(2).scale([1])
    assert Model(3).scale([1, 2]) == expected


def test_rows_and_whole_calls_of_one_function_do_not_share(cache):
    def total(ids):
        return [sum(ids)] * len(ids)

    assert cache.memoize_rows("ids", version=1)(total)([1, 2]) == [3, 3]
    assert cache.memoize(version=1)(total)([1]) == [1]

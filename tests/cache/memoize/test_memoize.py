"""`memoize` on plain functions: what it keeps, what it caches and how it reads arguments."""

import functools
import inspect
import itertools

import numpy as np
import pytest


@pytest.fixture
def serial():
    """Gives a new number on each call, so that a repeated answer shows a hit."""
    return itertools.count().__next__


def classify(image: np.ndarray, top_k: int = 5) -> list:
    """Name the likeliest classes."""
    return image.argsort()[::-1][:top_k].tolist()


def test_decorated_function_is_a_real_function(cache):
    @cache.memoize
    def identity(x):
        return x

    assert inspect.isfunction(identity)


@pytest.mark.parametrize("bare", [True, False])
def test_wrapper_looks_like_the_original(cache, bare):
    wrapper = (cache.memoize if bare else cache.memoize())(classify)
    assert inspect.signature(wrapper) == inspect.signature(classify)
    assert (wrapper.__name__, wrapper.__module__) == ("classify", __name__)
    assert wrapper.__doc__ == "Name the likeliest classes."
    assert wrapper.__wrapped__ is classify
    assert [wrapper(np.array([1, 3, 2]), 2) for _ in range(2)] == [[1, 2], [1, 2]]
    assert cache.stats(f"{__name__}.classify").hits == 1


def test_position_keyword_and_default_are_one_call(cache, serial):
    @cache.memoize
    def function(a, /, b, c=3, *, d=4):
        return serial(), a, b, c, d

    same = [function(1, 2), function(1, b=2), function(1, 2, 3), function(1, d=4, c=3, b=2)]
    assert same == [(0, 1, 2, 3, 4)] * 4
    assert function(1, 2, 4, d=3) == (1, 1, 2, 4, 3)
    assert function(1, 2, 3.0)[0] == 2


def test_variadic_arguments_count_but_the_order_of_keywords_does_not(cache, serial):
    function = cache.memoize(lambda *args, **kwargs: serial())
    assert function(1, a=1, b=2) == function(1, b=2, a=1) == 0
    others = [function(1, a=2, b=1), function(1, 2), function((1, 2)), function(2, 1), function()]
    others += [function({"a": 1}), function(a=1), function("a", 1)]
    assert others == list(range(1, 9))


def test_order_counts_inside_a_dict_argument(cache):
    names = cache.memoize(lambda options: list(options))
    assert [names({"a": 1, "b": 2}), names({"b": 2, "a": 1})] == [["a", "b"], ["b", "a"]]


def test_keyword_may_repeat_the_name_of_a_positional_only_parameter(cache):
    function = cache.memoize(lambda a, /, **rest: (a, rest))
    assert [function(1, a=2), function(1, a=3)] == [(1, {"a": 2}), (1, {"a": 3})]


def test_parameters_may_have_any_name(cache):
    function = cache.memoize(
        lambda key, model, self, cache, args: key + model + self + cache + args
    )
    assert function(key=1, model=2, self=3, cache=4, args=5) == 15
    assert function(1, 2, 30, 4, 5) == 42


@pytest.mark.parametrize(
    ("args", "kwargs"), [((), {}), ((1, 2, 3), {}), ((1,), {"a": 1}), ((1,), {"unknown": 1})]
)
def test_bad_call_raises_even_when_an_answer_is_held(cache, args, kwargs):
    function = cache.memoize(lambda a, *, b=2: a)
    function(1)
    with pytest.raises(TypeError):
        function(*args, **kwargs)


def test_default_that_cannot_be_cached_is_fine_until_overridden(cache, serial):
    unset = object()
    function = cache.memoize(lambda x, option=unset: serial())
    assert [function(1), function(1), function(1, None)] == [0, 0, 1]
    with pytest.raises(TypeError, match="option"):
        function(1, object())


def test_mutable_default_is_read_at_each_call(cache):
    weights = [1]
    total = cache.memoize(lambda values=weights: sum(values))
    assert total() == 1
    weights.append(2)
    assert total() == 3


def test_unsupported_argument_is_named_before_the_function_runs(cache):
    function = cache.memoize(lambda text, images: pytest.fail("must not run"))
    with pytest.raises(TypeError, match=r"images\[1\]"):
        function("caption", [np.ones(2), object()])


def test_unsupported_result_raises(cache):
    with pytest.raises(TypeError, match=r"response\[1\]"):
        cache.memoize(lambda: [1, object()])()


def test_ignored_arguments_reach_the_function_and_not_the_key(cache):
    function = cache.memoize(ignore=("log",))(lambda x, log: log.append(x))
    first, second = [object()], []
    function(1, first), function(1, log=second), function(2, second)
    assert (first[1:], second) == ([1], [2])


def test_ignoring_an_unknown_parameter_raises(cache):
    with pytest.raises((TypeError, ValueError), match="top_p"):
        cache.memoize(ignore=("top_p",))(classify)


def test_key_function_chooses_what_is_hashed(cache, serial):
    @cache.memoize(key=lambda words, scale=1: (sorted(words), scale))
    def function(words, scale=1):
        return serial(), len(words)

    assert function({"a", "b"}) == function(["b", "a"], scale=1) == (0, 2)
    assert function({"a", "b"}, 2) == (1, 2)


def test_none_is_cached(cache):
    calls = []
    function = cache.memoize(lambda x: calls.append(x))
    assert [function(1), function(1), calls] == [None, None, [1]]


@pytest.mark.parametrize("error", [KeyError("once"), KeyboardInterrupt()], ids=repr)
def test_exceptions_are_not_cached(cache, serial, error):
    @cache.memoize
    def flaky():
        if serial() == 0:
            raise error
        return "recovered"

    with pytest.raises(type(error)) as raised:
        flaky()
    assert raised.value is error
    assert flaky() == "recovered"


def test_each_caller_owns_its_answer(cache):
    ones = cache.memoize(lambda: np.ones(4))
    for _ in range(3):
        answer = ones()
        assert answer.sum() == 4
        answer[:] = 0


def test_hits_are_lent_when_asked(cache):
    ones = cache.memoize(copy=False)(lambda: np.ones(500))
    ones()
    assert not ones().flags.writeable
    assert np.shares_memory(ones(), ones())


def test_answer_is_stored_under_the_arguments_as_they_were_passed(cache):
    @cache.memoize
    def increment(x):
        x += 1
        return x.sum()

    assert [increment(np.zeros(500)), increment(np.ones(500))] == [500, 1000]


def test_answer_too_large_to_store_is_still_returned(small_cache):
    assert small_cache.memoize(lambda n: bytes(n))(1 << 20) == bytes(1 << 20)
    assert small_cache.stats().rejected == 1


def test_recursion_reuses_its_own_answers(cache):
    @cache.memoize
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(50) == 12_586_269_025
    assert (fibonacci.cache_info().hits, fibonacci.cache_info().misses) == (48, 51)


def test_answer_begun_before_an_invalidation_is_not_kept(cache, serial):
    @cache.memoize(model="m")
    def function():
        cache.invalidate("m")
        return serial()

    assert [function(), function(), len(cache)] == [0, 1, 0]


@pytest.mark.parametrize("version", [None, 1])
def test_cache_clear_forgets_one_function_alone(cache, serial, version):
    @cache.memoize(model="m", version=version)
    def cleared():
        return serial()

    @cache.memoize(model="m", version=version)
    def kept():
        return serial()

    assert [cleared(), cleared(), kept(), kept()] == [0, 0, 1, 1]
    cleared.cache_clear()
    assert (cleared.cache_info().hits, cleared.cache_info().misses, len(cache)) == (0, 0, 1)
    assert [cleared(), cleared(), kept()] == [2, 2, 1]
    assert (kept.cache_info().hits, kept.cache_info().misses) == (2, 1)


def test_cache_info_is_frozen(cache):
    info = cache.memoize(classify).cache_info()
    with pytest.raises(AttributeError):
        info.hits = 1


@pytest.mark.parametrize(
    "function",
    [functools.partial(classify, top_k=1), lambda image: classify(image, 1)],
    ids=["partial", "lambda"],
)
def test_other_callables_can_be_memoized(cache, function):
    best = cache.memoize(function)
    assert [best(np.array([1, 3, 2])) for _ in range(2)] == [[1], [1]]
    assert best.cache_info().hits == 1

"""Memoizing things that are not plain functions: decorated ones, partials and lambdas."""

import copy
import functools
import subprocess
import sys

import pytest


def named_default(function):
    @functools.wraps(function)
    def wrapper(x, k=10):
        return function(x, k)

    return wrapper


def hidden_default(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return function(*args, **{"k": 10} | kwargs)

    return wrapper


@pytest.mark.parametrize("decorator", [named_default, hidden_default])
def test_default_that_a_decorator_changed_is_not_taken_for_the_inner_one(cache, decorator):
    @cache.memoize
    @decorator
    def top(x, k=5):
        return k

    assert [top("a"), top("a", k=5), top(x="a")] == [10, 5, 10]
    assert top.cache_info().hits == 1


def test_rows_are_found_through_a_decorator_on_a_method(cache):
    def passing_on(method):
        return functools.wraps(method)(lambda self, *args, **kw: method(self, *args, **kw))

    class Model:
        @cache.memoize_rows("texts")
        @passing_on
        def lengths(self, texts):
            return [len(text) for text in texts]

    model = Model()
    assert (model.lengths(["a"]), model.lengths(["bb", "a"])) == ([1], [2, 1])
    assert Model.lengths.cache_info().hits == 1


def test_row_argument_hidden_in_star_args_is_refused(cache):
    @cache.memoize_rows("a", "b")
    def pair(*args, **kwargs):
        return list(zip(args[0], kwargs["b"], strict=True))

    with pytest.raises(TypeError, match=r"which argument .* is a.*by keyword"):
        pair([1, 2, 3], b=[7, 7, 8])


def test_version_does_not_cover_a_partials_arguments_or_another_lambda(cache):
    memoize = cache.memoize(model="m", version=1)
    powers = [memoize(functools.partial(pow, base)) for base in (2, 3, 2)]
    assert [power(3) for power in powers] == [8, 27, 8]
    assert cache.stats().hits == 1
    assert [memoize(f)(10) for f in (lambda x: x + 1, lambda x: x + 2)] == [11, 12]


@pytest.mark.parametrize("version", [None, 1])
def test_static_methods_class_index_counts_by_value(cache, version):
    class Labels:
        @staticmethod
        @cache.memoize(version=version)
        def name(cls):
            return ["cat", "dog"][cls]

    assert [Labels.name(0), Labels.name(1), Labels.name(0)] == ["cat", "dog", "cat"]


def test_method_under_a_decorator_object_still_gets_its_instance(cache):
    class Model:
        factor = 3

        @cache.memoize
        @functools.lru_cache(maxsize=0)  # noqa: B019
        def scale(self, x):
            return self.factor * x

    assert Model().scale(2) == 6


def test_cache_clear_keeps_the_same_function_at_another_version(cache):
    def make(version):
        return cache.memoize(model="m", version=version)(lambda x: version)

    first, second = make(1), make(2)
    assert (first(0), second(0)) == (1, 2)
    first.cache_clear()
    assert (second(0), second.cache_info().hits, len(cache)) == (2, 1, 1)


def test_deep_copy_of_an_object_stays_on_a_cache_that_it_does_not_hold(cache):
    class Model:
        def __init__(self):
            self.offset = 1
            self.predict = cache.memoize(model="m")(self._predict)

        def _predict(self, x):
            return x + self.offset

    twin = copy.deepcopy(Model())
    assert twin.predict(1) == 2
    twin.offset = 4
    cache.invalidate("m")
    assert twin.predict(1) == 5


@pytest.mark.slow
def test_rebound_function_of_a_script_reaches_a_worker_that_lacks_the_script():
    pytest.importorskip("cloudpickle")
    send = """
import sys, cloudpickle, servecore
def scale(x, factor=3): return x * factor
scale = servecore.Cache("1MiB").memoize(scale)
sys.stdout.buffer.write(cloudpickle.dumps(scale))
"""
    receive = """
import pickle, sys
scale = pickle.load(sys.stdin.buffer)
print(scale(2), scale(2, 3), scale.cache_info().hits)
"""
    pickled = subprocess.check_output([sys.executable, "-c", send])
    assert subprocess.check_output([sys.executable, "-c", receive], input=pickled) == b"6 6 1\n"


@pytest.mark.parametrize("options", [{}, {"depends_on": []}])
def test_methods_of_built_in_types(cache, options):
    calls = [((3).__add__, 4, 7), ((5).__add__, 4, 9), (str.upper, "a", "A"), (str.__len__, "a", 1)]
    for method, argument, expected in calls:
        memoized = cache.memoize(method, **options)
        assert memoized(argument) == memoized(argument) == expected
        assert memoized.cache_info().hits == 1
        assert memoized(argument * 2) == method(argument * 2)

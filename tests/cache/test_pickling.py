"""A cache, and whatever holds one, can be sent to a spawned worker."""

import asyncio
import copy
import functools
import pickle
import time

import pytest

import servecore as sc

WORKER = """
import importlib
import multiprocessing
import pickle
import sys
import servecore as sc

cache = sc.Cache("1MiB")

@cache.memoize
def double(x):
    return 2 * x

class Model:
    def __init__(self, factor):
        self.factor = factor
        self.cache = sc.Cache("2MiB")

    @cache.memoize
    def scale(self, x):
        return x * self.factor

    @cache.memoize_rows("xs")
    def scale_rows(self, xs):
        return [x * self.factor for x in xs]

def work(payload):
    model, function = pickle.loads(payload)
    model.factor = 5
    answers = [(model.scale(1), model.scale_rows([1, 2]), function(4)) for _ in range(2)]
    hits = model.scale.cache_info().hits
    return answers[1], hits, len(model.cache), model.cache.stats().capacity

if __name__ == "__main__":
    model = Model(3)
    model.scale(1), model.scale_rows([1]), double(4)
    model.cache.put(model.cache.key(0, model="m"), "private")
    payload = importlib.import_module(sys.argv[1]).dumps((model, double))
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(*pool.apply_async(work, [payload]).get(30))
"""


@pytest.fixture(params=["pickle", "cloudpickle"])
def pickler(request):
    return pytest.importorskip(request.param)


def scale(xs, factor=2):
    return [x * factor for x in xs]


class Service:
    """Memoizes a method of its own in a cache of its own."""

    def __init__(self, factor):
        self.factor, self.cache = factor, sc.Cache("1MiB")
        self.predict = self.cache.memoize(self)
        self.predict_rows = self.cache.memoize_rows("xs")(self.compute)

    def compute(self, xs):
        return scale(xs, self.factor)

    def __call__(self, xs):
        return self.compute(xs)


def by_value(value):
    return pickle.loads(pytest.importorskip("cloudpickle").dumps(value))


def test_private_cache_arrives_empty_and_apart(cache, put_all, pickler):
    [key] = put_all(cache, ["request"], "confidential")
    payload = pickler.dumps(cache)
    assert b"confidential" not in payload
    with pickle.loads(payload) as twin:
        assert type(twin) is sc.Cache
        assert (len(twin), twin.stats().inserts, twin.stats().capacity) == (0, 0, 2**23)
        put_all(twin, ["request"], "other")
        with pytest.raises(ValueError, match="cache"):
            twin.get(key)
    assert cache.get(key) == "confidential"


def test_settings_travel_with_the_cache(put_all, pickler):
    twin = pickle.loads(pickler.dumps(sc.Cache("256KiB", ttl=0.01, exact=True)))
    # Only an exact cache would have to store so large a request.
    assert twin.put(twin.key(bytes(1 << 20), model="m"), "answer") is False
    [key] = put_all(twin, ["request"], "answer")
    time.sleep(0.03)
    assert twin.get(key) is None


@pytest.mark.slow
def test_spawned_worker_runs_memoized_functions_and_methods(run_python, pickler):
    assert run_python(WORKER, pickler.__name__) == f"(5, [5, 10], 8) 1 0 {2**21}"


@pytest.mark.parametrize("rows", [False, True])
def test_function_sent_by_value_brings_its_options_and_its_cache(cache, rows):
    options = {"model": "m", "version": 2, "ignore": ("trace",)}
    decorate = cache.memoize_rows("xs", **options) if rows else cache.memoize(**options)

    @decorate
    def negate(xs, trace=None):
        return [-x for x in xs]

    @decorate
    async def anegate(xs, trace=None):
        return [-x for x in xs]

    negate([1])
    twin_cache, twin, atwin = by_value((cache, negate, anegate))
    assert twin([1], object()) == twin([1]) == asyncio.run(atwin([1])) == [-1]
    assert (twin.cache_info().hits, twin.cache_info().misses) == (1, 1)
    assert (twin_cache.stats("m").entries, len(cache)) == (2, 1)


@pytest.mark.parametrize("function", [scale, functools.partial(scale, factor=2)])
def test_wrapper_without_a_name_of_its_own_can_be_sent(cache, pickler, function):
    wrapper = cache.memoize(function)
    wrapper([1])
    twin = pickle.loads(pickler.dumps(wrapper))
    assert twin([1]) == twin([1]) == [2]
    assert (twin.cache_info().hits, twin.cache_info().misses) == (1, 1)


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, by_value, lambda value: pickle.loads(pickle.dumps(value))],
    ids=["deepcopy", "cloudpickle", "pickle"],
)
def test_duplicate_of_an_object_that_holds_wrappers_answers_for_itself(duplicate):
    original = Service(2)
    original.predict([1]), original.predict_rows([1])
    twin = duplicate(original)
    twin.factor = 3
    assert twin.predict([1]) == twin.predict_rows([1]) == [3]
    assert original.predict([1]) == original.predict_rows([1]) == [2]
    assert len(twin.cache) == len(original.cache) == 2


def test_cache_can_be_sent_while_it_computes(cache):
    key = cache.key("request", model="m")

    def compute():
        twin = by_value(cache)
        return twin.get_or_compute(twin.key("request", model="m"), lambda: "independent")

    assert cache.get_or_compute(key, compute) == "independent"

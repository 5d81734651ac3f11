"""The raw entry points neither leak references nor drop ones they do not own."""

import collections
import contextlib
import dataclasses
import gc
import sys
import tracemalloc
import types
import weakref

import numpy as np
import pytest

import servecore as sc
from servecore import _core

Tracked = collections.namedtuple("Tracked", "value")


@dataclasses.dataclass
class Holder:
    value: object


class Custom:
    def __init__(self, value):
        self.value = value


sc.register_node(Custom, lambda custom: [custom.value], lambda tree: Custom(*tree))

CALLS = {
    "key": lambda s: s.cache.key(s.tree, model=s.model, version=s.version),
    "key comparison": lambda s: (s.key == s.absent, s.key == s.default, hash(s.key)),
    "hit": lambda s: s.cache.get(s.key, s.default),
    "borrow": lambda s: s.cache.get(s.key, copy=False),
    "miss": lambda s: s.cache.get(s.absent, default=s.default),
    "insert": lambda s: (s.cache.put(s.absent, s.tree, ttl=s.ttl), s.cache.delete(s.absent)),
    "held put": lambda s: s.cache.put(s.key, s.tree),
    "oversized put": lambda s: s.cache.put(s.absent, [s.tree, s.oversized]),
    "memoized hit": lambda s: s.memoized(s.tree, extra=s.array),
    "memoized miss": lambda s: (s.memoized(s.tree), s.memoized.cache_clear()),
    "codec": lambda s: _core.decode(_core.encode(s.tree)),
}

FAILING_CALLS = {
    "bad request": lambda s: s.cache.key([s.tree, s.default], model=s.model),
    "bad response": lambda s: s.cache.put(s.absent, {"a": s.tree, "b": Holder(s.default)}),
    "bad ttl": lambda s: s.cache.put(s.absent, s.tree, ttl=s.model),
    "bad key": lambda s: s.cache.get(s.array, s.default),
    "bad argument": lambda s: s.memoized(s.tree, extra=s.default),
    "bad call": lambda s: s.memoized(s.tree, tree=s.array),
    "function raises": lambda s: s.memoized(s.tree, fail=True),
    "bad bytes": lambda s: _core.decode(s.truncated),
}


@pytest.fixture
def scene(small_cache):
    """Arguments for every call, each an object whose reference count can be watched."""
    s = types.SimpleNamespace(cache=small_cache, default=object(), ttl=1e6, version=10**12)
    s.array, s.oversized, s.model = np.arange(400.0), bytes(1 << 20), "-".join("model")
    s.text, s.big, s.scalar = "é\ud800" * 9, 3**99, np.float32(2)
    s.times = np.zeros(2, ">M8[s]")
    s.dtype, s.time_dtype, s.classes = s.array.dtype, s.times.dtype, (Tracked, Holder, Custom)
    s.tree = {
        s.text: [s.array, s.array[::2], s.times, np.array([s.text], dtype=object)],
        "nodes": (
            Tracked(s.big),
            Holder(s.scalar),
            Custom(s.array),
            collections.OrderedDict(a=1.5),
        ),
    }
    s.key, s.absent = (small_cache.key(n, model=s.model) for n in range(2))
    s.truncated = _core.encode(s.tree)[:-2000]
    small_cache.put(s.key, s.tree)

    @small_cache.memoize(model=s.model)
    def memoized(tree, fail=False, **rest):
        if fail:
            raise ValueError
        return tree

    s.memoized = memoized
    return s


def assert_steady(call, watched, rounds):
    def measure(calls):
        for _ in range(calls):
            call()
        if sys.version_info >= (3, 13):
            sys._clear_internal_caches()  # without a GIL, they keep many attribute names
        gc.collect(1)
        return np.array([sys.getrefcount(item) for item in watched])

    def growth():
        tracemalloc.start()
        try:
            after = measure(rounds)
            grown, _ = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        # A leak in each call would move a count by `rounds`, or hold at least 16 bytes a round.
        assert np.abs(after - before).max() < max(rounds // 10, 50)
        return grown

    before = measure(rounds // 20)
    # Free lists and caches take a few kB once, so the quick run finds only larger leaks. A leak
    # shows in every try, unlike an allocation that the interpreter or another thread makes once.
    assert any(growth() < 16 * max(rounds, 1000) for _ in range(3))


@pytest.mark.parametrize("rounds", [100, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [*CALLS, *FAILING_CALLS])
def test_call_leaves_reference_counts_and_the_heap_as_they_were(scene, name, rounds):
    def call():
        if name in CALLS:
            return CALLS[name](scene)
        with contextlib.suppress(TypeError, ValueError):
            FAILING_CALLS[name](scene)
            pytest.fail("the call must raise")

    assert_steady(
        call, [*vars(scene).values(), *scene.classes, type(scene.key), True, False], rounds
    )


def test_cache_keeps_neither_request_nor_response_alive(cache):
    arrays = [np.ones(1000), np.ones(1000)]
    alive = [weakref.ref(array) for array in arrays]
    cache.put(cache.key(arrays[0], model="m"), arrays[1])
    arrays.clear()
    assert [ref() for ref in alive] == [None, None]


def test_cycle_through_a_memoized_function_is_collected():
    class Service:
        def __init__(self):
            self.cache = sc.Cache("1MiB")
            self.predict = self.cache.memoize(lambda x, owner=self: x, key=lambda x: (x, id(self)))

    service = Service()
    service.predict(1)
    alive = weakref.ref(service)
    del service
    gc.collect()
    assert alive() is None

"""Which entries leave when room is needed."""

import random
from collections import OrderedDict

import numpy as np
import pytest

import servecore as sc

PAGE = np.zeros(4096, np.uint8)


def held(cache, keys):
    return [index for index, key in enumerate(keys) if cache.get(key) is not None]


def test_evict_removes_the_oldest_and_returns_how_many(cache, put_all):
    keys = put_all(cache, range(6), "response")
    assert [cache.evict(), cache.evict(0), cache.evict(count=2)] == [1, 0, 2]
    assert held(cache, keys) == [3, 4, 5]
    assert [cache.evict(100), cache.evict()] == [3, 0]


def test_negative_count_is_refused(cache):
    with pytest.raises(ValueError, match="count"):
        cache.evict(-1)


@pytest.mark.parametrize(
    "use",
    [
        lambda cache, key: cache.get(key),
        lambda cache, key: cache.get(key, copy=False),
        lambda cache, key: cache.put(key, "again"),
    ],
    ids=["get", "borrow", "put"],
)
def test_use_makes_an_entry_the_newest(cache, put_all, use):
    keys = put_all(cache, range(3), PAGE)
    use(cache, keys[0])
    cache.evict(2)
    assert held(cache, keys) == [0]


def test_full_cache_keeps_the_newest_entries(small_cache, put_all):
    keys = put_all(small_cache, range(200), PAGE)
    count = len(small_cache)
    assert 32 < count < 64
    assert held(small_cache, keys) == list(range(200 - count, 200))
    assert small_cache.stats().evictions == 200 - count


def test_freed_neighbours_join_into_one_hole(small_cache, put_all):
    keys = put_all(small_cache, range(1000), bytes(200))
    random.Random(0).shuffle(keys)
    for key in keys:
        small_cache.delete(key)
    assert small_cache.put(small_cache.key("large", model="m"), bytes(200 << 10))


def test_large_entry_displaces_as_many_small_ones_as_it_needs(small_cache, put_all):
    put_all(small_cache, range(1000), bytes(200))
    [key] = put_all(small_cache, ["large"], bytes(200 << 10))
    assert small_cache.get(key) == bytes(200 << 10)


@pytest.mark.parametrize("size", [32 << 20, pytest.param(256 << 20, marks=pytest.mark.slow)])
def test_large_put_into_a_shuffled_cache_evicts_a_bounded_amount(put_all, size):
    with sc.Cache(size) as cache:
        keys = put_all(cache, range(size // PAGE.nbytes), PAGE)
        random.Random(0).shuffle(keys)
        before = len(held(cache, keys))
        put_all(cache, ["large"], np.zeros(size // 32, np.uint8))
        assert (before + 1 - len(cache)) * PAGE.nbytes <= size // 8


def ideal_lru_hits(trace, sizes, capacity):
    entries, used, hits = OrderedDict(), 0, 0
    for item in trace:
        if item in entries:
            hits += 1
            entries.move_to_end(item)
            continue
        entries[item] = sizes[item]
        used += sizes[item]
        while used > capacity:
            used -= entries.popitem(last=False)[1]
    return hits


def test_hit_rate_on_mixed_sizes_is_within_two_points_of_an_ideal_lru():
    rng, items, capacity = random.Random(0), range(5000), 64 << 20
    sizes = [int(2 ** rng.uniform(10, 20)) for _ in items]
    trace = rng.choices(items, [1 / (rank + 1) for rank in items], k=20_000)
    payload = np.zeros(1 << 20, np.uint8)
    hits = 0
    with sc.Cache(capacity) as cache:
        for item in trace:
            key = cache.key(item, model="m")
            if cache.get(key, copy=False) is None:
                assert cache.put(key, payload[: sizes[item]])
            else:
                hits += 1
    assert hits >= ideal_lru_hits(trace, sizes, capacity) - 0.02 * len(trace)

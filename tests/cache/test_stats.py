"""What `stats` counts."""

import time

import pytest

COUNTS = [
    *("entries", "lookups", "hits", "misses", "inserts"),
    *("rejected", "evictions", "expirations", "errors"),
]


def assert_counts(stats, **expected):
    """Counters that are not named must be zero."""
    assert {name: getattr(stats, name) for name in COUNTS} == dict.fromkeys(COUNTS, 0) | expected


@pytest.mark.parametrize("model", [None, "never seen"])
def test_counters_start_at_zero(cache, model):
    stats = cache.stats(model)
    assert_counts(stats)
    assert (stats.lookup_ns, stats.insert_ns, stats.saved_ns, stats.hit_rate) == (0, 0, 0, 0)


def test_each_operation_is_counted_once(small_cache, put_all):
    keys = put_all(small_cache, range(5), "response")
    small_cache.put(keys[4], "held already")
    small_cache.put(small_cache.key("oversized", model="m"), bytes(1 << 20))
    small_cache.evict(2)
    small_cache.delete(keys[2])
    for key in keys:
        small_cache.get(key)
    stats = small_cache.stats()
    assert_counts(stats, entries=2, lookups=5, hits=2, misses=3, inserts=5, rejected=1, evictions=2)
    assert stats.hit_rate == pytest.approx(0.4)


def test_used_bytes_and_utilization_follow_what_is_stored(cache, put_all):
    empty = cache.stats().used_bytes
    put_all(cache, range(10), bytes(100_000))
    stats = cache.stats()
    assert 1_000_000 <= stats.used_bytes - empty < 1_010_000
    assert stats.utilization == pytest.approx(stats.used_bytes / 2**23)


def test_each_model_is_counted_apart_with_its_versions_together(cache, put_all):
    put_all(cache, range(2), bytes(10_000), model="a", version=1)
    hit, *_ = put_all(cache, range(3), bytes(10_000), model="a", version=2)
    put_all(cache, range(1), "small", model="b")
    cache.get(hit)
    cache.get(cache.key("absent", model="b"))
    cache.evict()
    assert_counts(cache.stats("a"), entries=4, inserts=5, evictions=1, lookups=1, hits=1)
    assert_counts(cache.stats(model="b"), entries=1, inserts=1, lookups=1, misses=1)
    assert cache.stats("a").used_bytes >= 40_000 > cache.stats("b").used_bytes > 0


def test_lookup_with_an_outdated_key_is_a_miss(cache, put_all):
    [key] = put_all(cache, [0], "response")
    cache.clear()
    cache.get(key)
    assert_counts(cache.stats(), inserts=1, lookups=1, misses=1)


def test_time_in_the_cache_accumulates(cache, put_all):
    for key in put_all(cache, range(2000), "response"):
        cache.get(key)
    assert cache.stats().lookup_ns > 0
    assert cache.stats().insert_ns > 0


def test_each_hit_saves_the_time_that_its_answer_took(cache):
    slow = cache.memoize(lambda: time.sleep(0.02))
    slow()
    assert cache.stats().saved_ns == 0
    slow(), slow(), slow()
    assert cache.stats().saved_ns >= 3 * 19_000_000


def test_stats_are_a_frozen_snapshot(cache, put_all):
    stats = cache.stats()
    put_all(cache, [0], "response")
    assert stats.entries == 0
    assert not isinstance(stats, tuple)
    with pytest.raises(AttributeError):
        stats.hits = 1

"""Entries expire. A test sleeps only past a deadline, so a slow machine cannot fail it."""

import math
import time

import numpy as np
import pytest

import servecore as sc

SHORT, LONG = 0.02, 3600


def outlast(ttl):
    time.sleep(ttl + 0.02)


@pytest.mark.parametrize(
    ("of_cache", "of_entry", "expires"),
    [
        (None, None, False),
        (SHORT, None, True),
        (None, SHORT, True),
        (None, 1e-12, True),
        (LONG, None, False),
        (LONG, SHORT, True),
        (SHORT, LONG, False),
        (SHORT, math.inf, False),
        (SHORT, 1e300, False),
        (math.inf, None, False),
    ],
)
def test_ttl_of_an_entry_overrides_that_of_the_cache(of_cache, of_entry, expires):
    calls = []
    with sc.Cache("1MiB", ttl=of_cache) as cache:
        key = cache.key("request", model="m")
        cache.put(key, "answer", ttl=of_entry)
        record = cache.memoize(ttl=of_entry)(lambda x: calls.append(x))
        record(1)
        outlast(SHORT)
        record(1)
        assert cache.get(key) == (None if expires else "answer")
        assert len(calls) == (2 if expires else 1)


def test_expired_entry_leaves_as_a_counted_miss(cache):
    key = cache.key("request", model="m")
    empty = cache.stats().used_bytes
    cache.put(key, "answer", ttl=SHORT)
    outlast(SHORT)
    assert cache.get(key) is None
    stats = cache.stats()
    assert (stats.expirations, stats.evictions, stats.hits, stats.misses) == (1, 0, 0, 1)
    assert (stats.entries, stats.used_bytes) == (0, empty)


def test_put_replaces_an_expired_entry(cache):
    key = cache.key("request", model="m")
    cache.put(key, "old", ttl=SHORT)
    outlast(SHORT)
    assert cache.put(key, "new")
    assert (cache.get(key), len(cache)) == ("new", 1)


def test_neither_a_hit_nor_a_second_put_extends_a_life(cache):
    key = cache.key("request", model="m")
    cache.put(key, "first", ttl=0.15)
    cache.put(key, "second", ttl=LONG)
    for _ in range(4):
        cache.get(key)
        time.sleep(0.05)
    assert cache.get(key) != "first"


def test_view_outlives_the_expiry_of_its_entry(small_cache, put_all):
    key = small_cache.key("request", model="m")
    view = None
    while view is None:
        small_cache.put(key, np.ones(1000), ttl=SHORT)
        view = small_cache.get(key, copy=False)
    outlast(SHORT)
    assert small_cache.get(key) is None
    put_all(small_cache, range(100), np.zeros(1000))
    assert view.sum() == 1000


@pytest.mark.parametrize("ttl", [0, -1, -math.inf, math.nan, "60"])
@pytest.mark.parametrize(
    "use",
    [
        lambda cache, ttl: sc.Cache("1MiB", ttl=ttl),
        lambda cache, ttl: cache.put(cache.key(0, model="m"), 0, ttl=ttl),
        lambda cache, ttl: cache.memoize(ttl=ttl)(lambda: 0),
    ],
    ids=["Cache", "put", "memoize"],
)
def test_ttl_must_be_a_positive_number(cache, use, ttl):
    with pytest.raises((TypeError, ValueError) if ttl == "60" else ValueError, match="ttl"):
        use(cache, ttl)

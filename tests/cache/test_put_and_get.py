"""Storing, finding and deleting single entries."""

import numpy as np
import pytest


def test_miss_returns_the_default(cache):
    key, default = cache.key("request", model="m"), object()
    assert cache.get(key) is None
    assert cache.get(key, default) is default
    assert cache.get(key, default=default, copy=False) is default


def test_stored_none_is_not_a_miss(cache, put_all):
    [key] = put_all(cache, ["request"], None)
    assert cache.get(key, "default") is None


def test_put_under_a_held_key_keeps_the_first_response(cache, put_all):
    [key] = put_all(cache, ["request"], "first")
    before = cache.stats().used_bytes
    assert cache.put(key, np.ones(1000)) is True
    assert cache.get(key) == "first"
    assert (len(cache), cache.stats().used_bytes) == (1, before)


def test_delete_removes_one_entry_and_says_whether_it_did(cache, put_all):
    deleted, kept = put_all(cache, "ab", "old")
    assert cache.delete(deleted) is True
    assert cache.delete(deleted) is False
    assert (cache.get(deleted), cache.get(kept)) == (None, "old")
    assert cache.put(deleted, "new")
    assert cache.get(deleted) == "new"


@pytest.mark.parametrize("size", [3, 300_000])
def test_changing_a_response_never_changes_the_cache(cache, put_all, assert_same, size):
    response = {"x": np.ones(size), "tags": ["a"]}
    [key] = put_all(cache, ["request"], response)
    for owned in (response, cache.get(key)):
        owned["x"][:] = 0
        owned["tags"].append("b")
    assert_same(cache.get(key), {"x": np.ones(size), "tags": ["a"]})


@pytest.mark.parametrize("size", [256 << 10, 1 << 20])
def test_put_that_cannot_fit_evicts_nothing_and_leaks_nothing(small_cache, put_all, size):
    keys = put_all(small_cache, range(20), bytes(4096))
    used = small_cache.stats().used_bytes
    oversized = small_cache.key("oversized", model="m")
    for _ in range(3):
        assert small_cache.put(oversized, [np.ones(10), np.zeros(size, np.uint8)]) is False
    stats = small_cache.stats()
    assert (stats.used_bytes, stats.evictions, stats.rejected) == (used, 0, 3)
    assert small_cache.get(oversized) is None
    assert [small_cache.get(key) for key in keys] == [bytes(4096)] * 20


def test_put_that_raises_evicts_nothing_and_leaks_nothing(small_cache, put_all):
    put_all(small_cache, range(100), bytes(4096))
    before = small_cache.stats()
    with pytest.raises(TypeError):
        small_cache.put(small_cache.key("bad", model="m"), [np.ones(10_000), object()])
    after = small_cache.stats()
    assert (after.entries, after.used_bytes) == (before.entries, before.used_bytes)


def test_every_argument_may_be_given_by_name(cache):
    key = cache.key(request="request", model="m", version=None)
    assert cache.put(key=key, response="answer", ttl=None)
    assert cache.get(key=key, default=None, copy=True) == "answer"
    assert cache.delete(key=key)


def test_names_built_at_run_time_are_understood(cache, put_all):
    [key] = put_all(cache, ["request"], "answer")
    assert cache.key("request", **{"MODEL".lower(): "m"}) == key


@pytest.mark.parametrize(
    "call",
    [
        lambda cache, key: cache.key(model="m"),
        lambda cache, key: cache.key(1, "m"),
        lambda cache, key: cache.get(),
        lambda cache, key: cache.get(key, None, False),
        lambda cache, key: cache.get(key, key=key),
        lambda cache, key: cache.get(key, cpoy=False),
        lambda cache, key: cache.put(key),
        lambda cache, key: cache.put(key, 1, 60),
        lambda cache, key: cache.put(key, 1, response=2),
    ],
)
def test_call_that_does_not_fit_the_signature_raises(cache, call):
    key = cache.key(1, model="m")
    with pytest.raises(TypeError):
        call(cache, key)

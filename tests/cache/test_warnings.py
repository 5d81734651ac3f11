"""The faults that make a model miss every time are logged once for each model."""

import logging

import numpy as np
import pytest

import servecore as sc


class Unreadable:
    """It can be stored, but not rebuilt."""


def fail_to_rebuild(tree):
    raise OSError("the vocabulary is gone")


sc.register_node(Unreadable, lambda value: 0, fail_to_rebuild)


def by_key(cache, model, request, response):
    cache.get_or_compute(cache.key(request, model=model), lambda: response)


def by_memoize(cache, model, request, response):
    cache.memoize(model=model, version=1)(lambda x: response)(request)


def by_rows(cache, model, request, response):
    cache.memoize_rows("xs", model=model, version=1)(lambda xs: [response])([request])


@pytest.mark.parametrize("call", [by_key, by_memoize, by_rows])
def test_response_that_is_too_large_is_logged_once_for_each_model(small_cache, caplog, call):
    for model in ("first", "second", "first"):
        for request in range(3):
            call(small_cache, model, request, np.zeros(300_000, np.uint8))
    first, second = caplog.records
    assert (first.name, first.levelno) == ("servecore", logging.WARNING)
    assert "model 'first' is too large to cache: its entry takes 300" in first.message
    assert "a cache of 262144 bytes" in first.message
    assert "model 'second'" in second.message


def test_entry_that_cannot_be_read_is_logged_once_for_each_model(cache, caplog):
    for model in ("first", "second", "first"):
        assert cache.put(key := cache.key("x", model=model), Unreadable())
        assert cache.get(key) is None
    first, second = caplog.messages
    assert "model 'first' cannot be read back" in first
    assert "OSError: the vocabulary is gone" in first
    assert "model 'second'" in second


def test_row_that_cannot_be_read_is_logged(cache, caplog):
    fails = []

    class Fragile:
        pass

    sc.register_node(Fragile, lambda value: 0, lambda tree: fails and fails.pop()(tree))
    rows = cache.memoize_rows("xs", model="rows")(lambda xs: [Fragile() for _ in xs])
    rows([1, 2])
    fails += [fail_to_rebuild] * 2
    rows([1, 2])
    (message,) = caplog.messages
    assert "model 'rows' cannot be read back" in message and "the vocabulary is gone" in message


def test_each_fault_and_each_cache_is_logged_separately(caplog):
    for _ in range(2):
        with sc.Cache("256Ki") as cache:
            key = cache.key("x", model="m")
            assert not cache.put(key, bytes(300_000))
            assert cache.put(key, Unreadable()) and cache.get(key) is None
    assert ["too large" in message for message in caplog.messages] == [True, False] * 2


def test_put_refused_after_an_invalidation_is_not_logged(cache, caplog):
    key = cache.key("x", model="m")
    cache.invalidate("m")
    assert not cache.put(key, "stale")
    assert caplog.messages == []


def test_models_beyond_the_first_1024_count_as_one(small_cache, caplog):
    keys = [small_cache.key("x", model=f"m{n}") for n in range(1030)]
    for key in keys[1023:]:
        assert not small_cache.put(key, bytes(300_000))
    named, others = caplog.messages
    assert "'m1023'" in named and "beyond the first 1024" in others

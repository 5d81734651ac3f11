"""What one process does to a shared cache, the others see."""

import copy
import math
import multiprocessing
import pickle
import time

import pytest
from children import in_fork, isolated, map_in_forks
from segments import SIZE, answer, get, is_answer, put, reply_to_greeting
from waiting import DEADLINE

import servecore as sc


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
@isolated
def test_worker_shares_the_cache_that_it_is_given(name, method):
    cache = sc.Cache(SIZE, shared=name, ttl=3600, exact=True)
    assert put(cache, "greeting", "hello")
    worker = multiprocessing.get_context(method).Process(target=reply_to_greeting, args=(cache,))
    worker.start()
    worker.join(DEADLINE)
    assert worker.exitcode == 0
    assert get(cache, "reply") == "hello to you"


@pytest.mark.parametrize(
    "clone", [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]
)
def test_copy_is_the_same_cache_and_closes_alone(name, clone):
    with sc.Cache(SIZE, shared=name) as cache:
        assert put(cache, "greeting", "hello")
        with clone(cache) as other:
            reply_to_greeting(other)
        assert get(cache, "reply") == "hello to you"


@pytest.mark.parametrize("exact", [False, True])
@isolated
def test_large_requests_have_the_same_keys_in_every_process(name, exact):
    def attach():
        return sc.Cache(SIZE, shared=name, exact=exact)

    assert in_fork(lambda: put(attach(), {"x": answer(3)}, answer(2)))
    assert is_answer(get(attach(), {"x": answer(3)}), 2)
    assert get(attach(), {"x": answer(7)}) is None


@isolated
def test_entries_expire_for_everyone(name):
    cache = sc.Cache(SIZE, shared=name, ttl=0.05)
    ttls = [None, 0.01, 3600, math.inf]
    assert in_fork(lambda: all(put(cache, ttl, "held", ttl=ttl) for ttl in ttls))
    time.sleep(0.1)
    assert [get(cache, ttl) for ttl in ttls] == [None, None, "held", "held"]
    assert in_fork(cache.stats).expirations == 2


@pytest.mark.parametrize(
    ("method", "arguments", "left"),
    [
        ("invalidate", ("a", 1), ["a2", "b1"]),
        ("invalidate", ("a",), ["b1"]),
        ("clear", (), []),
        ("evict", (2,), ["b1"]),
    ],
)
@isolated
def test_removal_reaches_every_process(name, method, arguments, left):
    cache = sc.Cache(SIZE, shared=name)
    keys = {both: cache.key(0, model=both[0], version=both[1]) for both in ("a1", "a2", "b1")}
    assert all(cache.put(key, both) for both, key in keys.items())
    in_fork(lambda: getattr(sc.Cache(SIZE, shared=name), method)(*arguments))
    assert [both for both, key in keys.items() if cache.get(key) == both] == left
    assert len(cache) == len(left)


@isolated
def test_key_from_before_a_fork_deletes_for_everyone(name):
    cache = sc.Cache(SIZE, shared=name)
    key = cache.key(0, model="m")
    assert cache.put(key, "answer")
    assert in_fork(cache.delete, key) is True
    assert cache.get(key) is None


@isolated
def test_slow_miss_cannot_be_stored_after_another_process_invalidates(name):
    cache = sc.Cache(SIZE, shared=name)
    key = cache.key(0, model="m")
    in_fork(cache.invalidate, "m")
    assert cache.put(key, "stale") is False
    assert get(cache, 0) is None


@isolated
def test_statistics_add_up_over_processes(name):
    def work(model):
        cache = sc.Cache(SIZE, shared=name)
        for number in range(100):
            assert get(cache, number, model=model) is None
            assert put(cache, number, model, model=model)
            assert [get(cache, number, model=model) for _ in range(2)] == [model] * 2

    map_in_forks(work, "abcd")
    cache = sc.Cache(SIZE, shared=name)
    for stats, share in [(cache.stats(), 400), (cache.stats("c"), 100)]:
        assert (stats.hits, stats.misses, stats.lookups) == (2 * share, share, 3 * share)
        assert (stats.inserts, stats.entries) == (share, share)


@pytest.mark.parametrize("identity", [{}, {"model": "m"}, {"version": 1}], ids=str)
@pytest.mark.parametrize("rows", [False, True])
def test_memoizing_needs_a_model_and_a_version_and_says_why(name, rows, identity):
    with sc.Cache(SIZE, shared=name) as cache, pytest.raises(ValueError, match="weights") as raised:
        decorate = cache.memoize_rows("x", **identity) if rows else cache.memoize(**identity)
        decorate(lambda x: x)
    assert "model=" in str(raised.value)
    assert "version=" in str(raised.value)


def test_bare_memoize_is_refused(name):
    with sc.Cache(SIZE, shared=name) as cache, pytest.raises(ValueError, match="version="):
        cache.memoize(lambda x: x)


@isolated
def test_workers_share_memoized_answers_of_one_version_until_one_clears_them(name):
    def load(worker, version):
        class Model:
            @sc.Cache(SIZE, shared=name).memoize(model="m", version=version)
            def predict(self, x):
                return worker

        return Model().predict

    assert in_fork(lambda: load("first", 1)(0)) == "first"
    assert in_fork(lambda: load("second", 2)(0)) == "second"
    predict = load("third", 1)
    assert predict(0) == "first"
    in_fork(lambda: load("fourth", 1).cache_clear())
    assert predict(0) == "third"

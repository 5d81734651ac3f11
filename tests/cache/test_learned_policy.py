"""What `policy="learned"` keeps. Each cache has its own hash secret, so the bounds have slack."""

import pickle
import random
import statistics

import numpy as np
import pytest

import servecore as sc

SIZE = 1 << 20
RESPONSE = bytes(1536)
ENTRIES = 550  # about as many as fit


@pytest.fixture(params=["private", "shared"])
def learned(request, name):
    shared = name if request.param == "shared" else None
    with sc.Cache(SIZE, policy="learned", shared=shared) as cache:
        yield cache


def zipf(count, keys=20_000):
    return random.Random(0).choices(range(keys), [1 / (n + 5) for n in range(keys)], k=count)


def misses(cache, requests, cost=lambda n: None, response=lambda n: RESPONSE):
    missed = []
    for n in requests:
        key = cache.key(n, model="m")
        if (found := cache.get(key)) is None:
            cache.put(key, response(n), cost=cost(n))
            missed.append(n)
        else:
            assert found == response(n)
    return missed


def share_held(cache, requests):
    return statistics.mean(cache.get(cache.key(n, model="m")) is not None for n in requests)


def test_it_misses_less_than_lru_on_skewed_traffic(learned):
    requests = zipf(40_000)
    assert len(misses(learned, requests)) < 0.9 * len(misses(sc.Cache(SIZE), requests))


def test_hot_set_survives_a_scan(learned):
    hot = range(200)
    misses(learned, random.Random(0).choices(hot, k=2000))
    misses(learned, range(1000, 1000 + 2 * ENTRIES))
    assert share_held(learned, hot) >= 0.95


def test_it_follows_a_change_of_traffic(learned):
    old, new, rng = range(400), range(1000, 1400), random.Random(0)
    misses(learned, rng.choices(old, k=20_000))
    misses(learned, rng.choices(new, k=6000))
    assert len(misses(learned, rng.choices(new, k=2000))) < 100


def test_it_keeps_what_costs_most(learned):
    keys = range(5 * ENTRIES)
    misses(learned, random.Random(0).choices(keys, k=30_000), lambda n: 0.01 if n % 10 else 1)
    assert share_held(learned, keys[::10]) > 0.9


def test_it_keeps_small_entries_in_place_of_large_ones_that_save_no_more(learned):
    keys = range(600)
    requests = random.Random(0).choices(keys, k=20_000)
    misses(learned, requests, response=lambda n: bytes(500 if n % 2 else 20_000))
    assert share_held(learned, keys[1::2]) > 0.75


def test_costs_that_are_noise_change_little():
    requests, rng = zipf(40_000), random.Random(1)

    def noisy(_):
        return 0.01 * rng.lognormvariate(0, 0.4) * (100 if rng.random() < 0.005 else 1)

    plain = misses(sc.Cache(SIZE, policy="learned"), requests)
    assert len(misses(sc.Cache(SIZE, policy="learned"), requests, noisy)) < 1.03 * len(plain)


@pytest.mark.parametrize(("is_stated", "kept"), [(False, 0), (True, 1)])
def test_one_slow_moment_is_believed_only_if_it_is_stated(learned, is_stated, kept):
    def store(n, seconds):
        key = learned.key(n, model="m")
        if learned.get(key) is None:
            key._set_cost(int(seconds * 1e9))
            learned.put(key, RESPONSE, cost=seconds if is_stated else None)

    for step, n in enumerate(zipf(16_000)):
        store(*((-1, 100) if step == 10_000 else (n, 0.001)))
    assert share_held(learned, [-1]) == kept


@pytest.mark.parametrize("size", ["16KiB", "17KiB", "64KiB"])
def test_smallest_caches_work(size):
    cache = sc.Cache(size, policy="learned")
    assert len(misses(cache, zipf(2000, 50), response=lambda n: n)) < 1500
    assert cache.evict(1000) > 0
    assert (len(cache), cache.stats().used_bytes) == (0, 0)


def test_large_put_evicts_little_more_than_its_size(learned):
    misses(learned, range(2 * ENTRIES))
    before = len(learned)
    assert learned.put(learned.key("large", model="m"), np.zeros(SIZE // 4, np.uint8))
    assert before - len(learned) < 0.3 * before


def test_pickle_and_repr_have_the_policy():
    copied = pickle.loads(pickle.dumps(sc.Cache(SIZE, policy="learned")))
    assert repr(copied) == f"Cache({SIZE}, ttl=None, exact=False, policy='learned')"


def test_processes_of_a_shared_cache_must_agree_on_it(name):
    sc.Cache(SIZE, shared=name, policy="learned")
    with pytest.raises(ValueError, match=r"policy=learned, not .*policy=lru"):
        sc.Cache(SIZE, shared=name)


@pytest.mark.parametrize("policy", ["LRU", "lfu", None])
def test_unknown_policy_is_refused_with_the_known_ones(policy):
    with pytest.raises(ValueError, match="'lru' or 'learned'"):
        sc.Cache(SIZE, policy=policy)

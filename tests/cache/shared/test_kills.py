"""Processes that are killed at random, in the middle of every kind of operation."""

import mmap
import random
import time
from collections import deque

import numpy as np
import pytest
from children import Fork, PipeSemaphore, isolated
from segments import SIZE, answer, assert_no_capacity_lost, borrow, get, is_answer, put

import servecore as sc

KILLS = 1000
NUMBERS = 64  # Their answers take about 1.5 times the cache.


class Weights:
    """A model that is swapped again and again, and whose answer is its generation."""

    def __init__(self):
        self._generations = np.frombuffer(mmap.mmap(-1, 16), np.int64)  # loaded, and oldest allowed

    def swap(self, cache):
        self._generations[0] += 1
        cache.invalidate("swapped")
        self._generations[1] += 1

    def check(self, cache):
        oldest = self._generations[1]
        key = cache.key(0, model="swapped")
        assert cache.get_or_compute(key, lambda: int(self._generations[0])) >= oldest


def work(cache, weights, seed, started):
    rng, views = random.Random(seed), deque(maxlen=2)
    rows = cache.memoize_rows("batch", model="rows", version=1)(
        lambda batch: [answer(number) for number in batch]
    )

    def read(number, key):
        assert (found := cache.get(key)) is None or is_answer(found, number)

    def lend(number, key):
        assert all(is_answer(*held) for held in views)
        if (view := cache.get(key, copy=False)) is not None:
            views.append((view, number))

    def compute(number, key):
        assert is_answer(cache.get_or_compute(key, lambda: answer(number)), number)

    def compute_rows(number, key):
        batch = [number, number // 2, number // 3]
        assert all(map(is_answer, rows(batch), batch))

    shares = {
        read: 20,
        lend: 10,
        compute: 10,
        compute_rows: 2,
        lambda number, key: cache.put(key, answer(number), ttl=rng.choice([None, 0.001])): 30,
        lambda number, key: cache.delete(key): 5,
        lambda number, key: cache.evict(3): 2,
        lambda number, key: cache.invalidate("m", number % 2 or None): 1,
        lambda number, key: cache.clear(): 0.2,
        lambda number, key: weights.check(cache): 5,
    }
    started.release()
    while True:
        for operation in rng.choices(list(shares), list(shares.values()), k=50):
            number = rng.randrange(NUMBERS)
            operation(number, cache.key(number, model="m", version=number % 2))


@pytest.mark.slow
@isolated
def test_random_kills_under_load_harm_no_answer_no_view_and_no_capacity(name):
    rng, weights, started = random.Random(0), Weights(), PipeSemaphore()
    cache = sc.Cache(SIZE, shared=name, flight_timeout=3600)
    views = [(borrow(cache, number), number) for number in range(100, 104)]

    def start(seed):
        attach = (lambda: cache) if seed % 2 else (lambda: sc.Cache(SIZE, shared=name))
        return Fork(lambda: work(attach(), weights, seed, started))

    workers = [start(-1)]
    started.acquire()
    for kill in range(KILLS):
        workers.append(start(kill))
        started.acquire()
        time.sleep(rng.uniform(0, 0.001))
        workers.pop(rng.randrange(len(workers))).kill()
        assert all(is_answer(*held) for held in views)
        if kill % 10 == 0:
            weights.swap(cache)
            weights.check(cache)
    workers.pop().kill()

    stats = cache.stats()
    assert min(stats.hits, stats.inserts) > KILLS
    assert stats.evictions > 0
    assert stats.errors == 0
    assert all(is_answer(*held) for held in views)
    views.clear()
    assert_no_capacity_lost(cache, name)


@pytest.mark.parametrize("kills", [20, pytest.param(100, marks=pytest.mark.slow)])
@isolated
def test_kills_inside_the_lock_harm_no_view_and_no_capacity(name, kills):
    """These workers do little but bookkeeping, so many of the kills leave the lock held."""
    rng, started = random.Random(0), PipeSemaphore()
    cache = sc.Cache(SIZE, shared=name)
    view = borrow(cache, 3)

    def churn():
        started.release()
        while True:
            for number in range(200):
                put(cache, number, number, model="small")
            put(cache, "large", bytes(SIZE // 2))
            cache.invalidate("small")

    for _ in range(kills):
        worker = Fork(churn)
        started.acquire()
        time.sleep(rng.uniform(0, 0.002))
        worker.kill()
        assert all(get(cache, number, model="small") in (None, number) for number in range(200))
        assert is_answer(view, 3)
    del view
    assert_no_capacity_lost(cache, name)

"""One cache under many threads. Large values are in the mix, since they release the GIL."""

import random
import threading

import numpy as np
import pytest
from waiting import DEADLINE

import servecore as sc

pytestmark = pytest.mark.usefixtures("frequent_switches")


def answer(n):
    return np.full([4, 500, 40_000][n % 3], n)


def test_mixed_operations_never_give_a_wrong_answer(threads):
    cache = sc.Cache("4MiB")
    empty = cache.stats().used_bytes

    def work(seed):
        rng = random.Random(seed)
        for _ in range(1000):
            n = rng.randrange(60)
            key = cache.key(answer(n), model="m", version=n % 2)
            found = cache.get(key, copy=rng.random() < 0.5)
            if found is None:
                cache.put(key, answer(n))
            if rng.random() < 0.03:
                rng.choice([cache.evict, cache.clear, lambda: cache.invalidate("m", 1)])()
            elif rng.random() < 0.1:
                cache.delete(key)
            assert found is None or np.array_equal(found, answer(n))

    threads.map(work, range(8))
    stats = cache.stats()
    assert stats.hits + stats.misses == stats.lookups == 8000
    assert stats.hits > 0
    cache.clear()
    assert cache.stats().used_bytes == empty


def test_racing_puts_of_one_key_leave_one_whole_response(threads):
    cache, barrier = sc.Cache("64MiB"), threading.Barrier(4)

    def work(n):
        response, seen = np.full(50_000, n), []
        for request in range(30):
            key = cache.key(request, model="m")
            barrier.wait(DEADLINE)
            assert cache.put(key, response)
            [value] = np.unique(cache.get(key))
            seen.append(value)
        return seen

    first, *others = threads.map(work, range(4))
    assert others == [first] * 3
    assert len(cache) == cache.stats().inserts == 30


def test_no_answer_is_older_than_the_last_invalidation(cache, threads):
    state = {"weights": 0, "announced": 0}
    predict = cache.memoize(model="m")(lambda n: np.full(40_000, state["weights"]))

    def read():
        while (announced := state["announced"]) < 100:
            assert predict(announced % 3)[0] >= announced

    readers = [threads.start(read) for _ in range(3)]
    for generation in range(1, 101):
        state["weights"] = generation
        cache.invalidate("m")
        state["announced"] = generation
        assert predict(generation % 3)[0] == generation
    for reader in readers:
        reader.result()


def test_memoized_function_counts_every_call(cache, threads):
    square = cache.memoize(lambda n: n * n)
    results = threads.map(lambda _: [square(n % 50) for n in range(500)], range(8))
    assert results == [[(n % 50) ** 2 for n in range(500)]] * 8
    assert square.cache_info().hits + square.cache_info().misses == 4000


@pytest.mark.parametrize("exact", [False, True])
def test_closing_under_load_ends_each_call_cleanly(threads, exact):
    cache, busy = sc.Cache("32MiB", exact=exact), threading.Barrier(5)

    def work(n):
        value = np.full(200_000, n)
        for step in range(10**9):
            key = cache.key([value, step], model="m")
            cache.put(key, value)
            assert np.array_equal(cache.get(key, value), value)
            if step == 3:
                busy.wait(DEADLINE)

    calls = [threads.start(work, n) for n in range(4)]
    busy.wait(DEADLINE)
    cache.stats()
    cache.close()
    for call in calls:
        with pytest.raises(ValueError, match="closed"):
            call.result()

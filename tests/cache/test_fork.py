"""A forked child gets a working copy of a private cache."""

import os
import threading
import warnings

import numpy as np
import pytest
from children import in_fork, isolated

import servecore as sc


def allow_fork_with_threads():
    warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)


@pytest.mark.slow
@isolated
def test_child_of_a_fork_under_load_has_a_whole_working_cache():
    allow_fork_with_threads()
    cache, stop = sc.Cache("8MiB"), threading.Event()

    def expected(n):
        return np.full([8, 30_000, 100_000][n % 3], n)

    predict = cache.memoize(model="m")(expected)

    def load(n):
        while not stop.is_set():
            n = (n + 7) % 60
            predict(n)

    def check():
        for n in range(60):
            assert np.array_equal(predict(n), expected(n))
        stats = cache.stats()
        assert stats.hits + stats.misses == stats.lookups
        # Memory that was pinned by threads that did not survive the fork must be free again.
        cache.clear()
        assert cache.put(cache.key("large", model="m"), bytes(7 << 20))

    for n in range(60):
        predict(n)
    assert cache.stats().evictions > 0
    workers = [threading.Thread(target=load, args=(n,), daemon=True) for n in range(3)]
    for worker in workers:
        worker.start()
    for _ in range(20):
        in_fork(check)
    assert all(worker.is_alive() for worker in workers)


@isolated
def test_child_keeps_its_entries_and_views_and_cannot_touch_its_parents():
    cache = sc.Cache("8MiB")
    key = cache.key("before", model="m")
    cache.put(key, np.ones(10_000))
    views = [cache.get(key, copy=False)]

    def check():
        assert cache.get(key).sum() == 10_000
        cache.clear()
        for n in range(300):
            assert cache.put(cache.key(n, model="m"), np.zeros(10_000))
        assert views.pop().sum() == 10_000
        assert cache.put(cache.key("large", model="m"), bytes(7 << 20))
        cache.close()

    in_fork(check)
    assert (len(cache), views[0].sum(), cache.get(key).sum()) == (1, 10_000, 10_000)


@isolated
def test_child_does_not_wait_for_a_computation_left_in_its_parent():
    allow_fork_with_threads()
    cache, parent = sc.Cache("8MiB"), os.getpid()
    entered, release = threading.Semaphore(0), threading.Event()

    def where(batch=None):
        if os.getpid() != parent:
            return ["child"]
        entered.release()
        release.wait()
        return ["parent"]

    whole, rows = cache.memoize(where), cache.memoize_rows("batch")(where)
    key = cache.key(0, model="m")
    asks = [lambda: whole([0]), lambda: rows([0]), lambda: cache.get_or_compute(key, where)]
    for ask in asks:
        threading.Thread(target=ask, daemon=True).start()
        entered.acquire()

    assert in_fork(lambda: [ask() for ask in asks]) == [["child"]] * 3
    release.set()
    assert [ask() for ask in asks] == [["parent"]] * 3

"""A forked child gets a working cache. Forks run in a fresh interpreter, free of frameworks."""

import textwrap

import pytest

PRELUDE = """
import os
import signal
import threading
import traceback
import numpy as np
import servecore as sc

cache = sc.Cache("8MiB")

def in_child(check):
    if pid := os.fork():
        assert os.waitpid(pid, 0)[1] == 0
        return
    signal.alarm(20)
    try:
        check()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)
"""


@pytest.fixture
def run_forking(run_python):
    return lambda script: run_python(PRELUDE + textwrap.dedent(script))


def test_child_of_a_fork_under_load_has_a_whole_working_cache(run_forking):
    printed = run_forking("""
        stop = threading.Event()
        expected = lambda n: np.full([8, 30_000, 100_000][n % 3], n)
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
            # Threads that did not survive the fork must not keep their bytes.
            cache.clear()
            assert cache.put(cache.key("large", model="m"), bytes(7 << 20))

        workers = [threading.Thread(target=load, args=(n,), daemon=True) for n in range(3)]
        for worker in workers:
            worker.start()
        for _ in range(20):
            in_child(check)
        stop.set()
        for worker in workers:
            worker.join()
        print(cache.stats().evictions > 0)
    """)
    assert printed == "True"


def test_child_keeps_its_entries_and_views_and_cannot_touch_its_parents(run_forking):
    printed = run_forking("""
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

        in_child(check)
        print(len(cache), views[0].sum(), cache.get(key).sum())
    """)
    assert printed == "1 10000.0 10000.0"


def test_child_does_not_wait_for_a_computation_left_in_its_parent(run_forking):
    printed = run_forking("""
        parent, entered, release = os.getpid(), threading.Semaphore(0), threading.Event()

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

        def check():
            assert [ask() for ask in asks] == [["child"]] * 3

        in_child(check)
        release.set()
        print(*(ask()[0] for ask in asks))
    """)
    assert printed == "parent parent parent"

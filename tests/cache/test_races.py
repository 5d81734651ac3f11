"""Races in the bindings. They are far likelier without the GIL, and CI runs them so too."""

import gc
import logging
import sys
import sysconfig
import threading
import weakref

import numpy as np
import pytest
from waiting import DEADLINE, eventually

import servecore as sc
from servecore import _core

pytestmark = pytest.mark.usefixtures("frequent_switches")

IS_FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))
ROUNDS = 20_000 if IS_FREE_THREADED else 500


@pytest.fixture
def together(threads):
    """Call `work(n)` in four threads that start at the same moment."""

    def together(work):
        barrier = threading.Barrier(4)
        return threads.map(lambda n: (barrier.wait(DEADLINE), work(n))[1], range(4))

    return together


@pytest.mark.skipif(not IS_FREE_THREADED, reason="this Python always has the GIL")
def test_importing_leaves_the_gil_off(run_python, monkeypatch):
    monkeypatch.delenv("PYTHON_GIL", raising=False)
    script = "import sys, servecore, servecore.ps; print(sys._is_gil_enabled())"
    assert run_python(script) == "False"
    assert not sys._is_gil_enabled(), "another package turned it on, so these tests prove little"


def test_threads_with_other_models_and_names_get_their_own_answers(cache, together):
    def work(n):
        for step in range(ROUNDS):
            # The names are new objects each time, and the responses' names share a cached slot.
            model, version = f"m{n}", step % 5
            key = cache.key(bytes(1000), model=model, version=version)
            expected = {f"a{n}{version}z": model}
            if step < 5:
                assert cache.put(key, expected)
            assert cache.get(key) == expected

    together(work)
    assert [cache.stats(f"m{n}").hits for n in range(4)] == [ROUNDS] * 4


def test_instances_with_other_versions_share_a_method(cache, together):
    class Model:
        def __init__(self, version):
            self.version = version

        @cache.memoize(version=lambda self: self.version)
        def predict(self):
            return self.version

    def work(n):
        model = Model(n)
        return {model.predict() for _ in range(ROUNDS)}

    assert together(work) == [{0}, {1}, {2}, {3}]


def test_every_hit_row_and_audit_is_counted(cache, together):
    whole = cache.memoize(audit=1)(lambda n: n)
    rows = cache.memoize_rows("x")(lambda x: x)
    whole(1), rows([1, 2])
    calls = ROUNDS // 4
    together(lambda _: [(whole(1), rows([1, 2])) for _ in range(calls)])
    assert (whole.cache_info().hits, whole.cache_info().audits) == (4 * calls, 4 * calls)
    assert (rows.cache_info().hits, rows.cache_info().misses) == (8 * calls, 2)


def test_counters_for_python_lose_nothing(together):
    counter, counters = _core.Counter(), memoryview(bytearray(24)).cast("q")

    def work(_):
        for _ in range(ROUNDS):
            counter.add(3)
            _core.add_counts(counters, 0, 1, 2, -1)

    together(work)
    assert (counter.value, counters.tolist()) == (12 * ROUNDS, [4 * ROUNDS, 0, -4 * ROUNDS])
    with pytest.raises(IndexError):
        _core.add_counts(counters, 3, 1)
    with pytest.raises(TypeError, match="int64"):
        _core.add_counts(memoryview(bytearray(24)), 0, 1)


def test_counts_outlive_many_threads(cache, threads):
    identity, barrier = cache.memoize(lambda n: n), threading.Barrier(40)
    identity(1)
    for _ in range(3):
        threads.map(lambda _: (identity(1), barrier.wait(DEADLINE)), range(40))
    assert identity.cache_info().hits == 120
    identity.cache_clear()
    assert identity.cache_info().hits == 0


def test_each_key_is_computed_once(cache, together):
    computed = []
    square = cache.memoize(lambda n: computed.append(n) or n * n)
    keys = range(ROUNDS // 10)
    assert together(lambda _: [square(n) for n in keys]) == [[n * n for n in keys]] * 4
    assert sorted(computed) == list(keys)


def test_each_stream_is_run_once(cache, together):
    runs = []

    @cache.memoize
    def count(n):
        runs.append(n)
        yield from range(n, n + 5)

    keys = range(ROUNDS // 100)
    expected = [list(range(n, n + 5)) for n in keys]
    assert together(lambda _: [list(count(n)) for n in keys]) == [expected] * 4
    assert sorted(runs) == list(keys)


def refill(container, n):
    """Replace all the items in one step, which frees the old ones and their table."""
    if isinstance(container, list):
        container[:] = [f"item {n}" for _ in range(n % 40)]
    else:
        container.clear()
        container.update({f"name {i}": f"item {n}" for i in range(n % 40)})


@pytest.mark.parametrize("kind", [list, dict])
def test_container_that_another_thread_refills_is_read_whole(cache, together, kind):
    container = kind()

    def work(n):
        for step in range(ROUNDS // 4):
            if n == 0:
                refill(container, step)
                continue
            cache.key(container, model="m")
            key = cache.key([n, step], model="m")
            cache.put(key, container)
            found = cache.get(key)
            items = list(found.values()) if kind is dict else found
            assert not items or items == items[:1] * (int(items[0].split()[1]) % 40)

    together(work)


@pytest.mark.parametrize("kind", [list, dict])
def test_dependency_that_another_thread_refills_is_compared_safely(together, kind):
    container = kind()
    records = [(container, *range(6))]

    def work(n):
        for step in range(ROUNDS):
            if n == 0:
                refill(container, 6 if step % 2 else 3)
            else:
                assert not _core.same_structure(records, [], [])

    together(work)


@pytest.mark.parametrize("copy", [True, False])
def test_closing_during_small_hits_frees_the_store_after_the_last(together, copy):
    for _ in range(ROUNDS // 200):
        cache = sc.Cache("64KiB")
        store, key = weakref.ref(cache._store), cache.key(1, model="m")
        cache.put(key, np.arange(100))

        def work(n, cache=cache, key=key):
            with pytest.raises(ValueError, match="closed"):
                for step in range(10**9):
                    assert cache.get(key, copy=copy)[99] == 99
                    if n < 2 and step == 20:
                        cache.close()

        together(work)
        eventually(lambda store=store: store() is None)


def test_cache_that_threads_have_shared_is_collected(together):
    cache = sc.Cache("64KiB")
    store, identity = weakref.ref(cache._store), cache.memoize(lambda n: n)
    assert together(identity) == [0, 1, 2, 3]
    del cache, identity
    eventually(lambda: gc.collect() >= 0 and store() is None)


def test_each_model_is_warned_of_once(small_cache, together, caplog):
    def work(_):
        for n in range(50):
            assert not small_cache.put(small_cache.key(1, model=f"m{n}"), bytes(300_000))

    with caplog.at_level(logging.WARNING, "servecore"):
        together(work)
    assert sorted(record.args[0] for record in caplog.records) == sorted(
        f"model 'm{n}'" for n in range(50)
    )

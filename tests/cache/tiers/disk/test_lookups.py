"""What one cache writes, the next one finds."""

import asyncio
import copy
import pickle
import sqlite3
import threading
import time

import numpy as np
import pytest
from disk_caches import fill, found, query, vector
from segments import get, put
from waiting import DEADLINE, eventually

import servecore as sc
from servecore.cache.tiers.disk import entries
from servecore.cache.tiers.disk.database import Database


@pytest.fixture
def reads(monkeypatch):
    """The thread of each query for entries."""
    threads, read = [], Database.read

    def counting(self, sql, parameters=()):
        if "sealed" in sql:
            threads.append(threading.current_thread())
        return read(self, sql, parameters)

    monkeypatch.setattr(Database, "read", counting)
    return threads


def test_a_hit_from_the_disk_counts_as_a_hit_and_stays_in_memory(start):
    with start() as first:
        put(first, "x", {"y": vector(1)}, cost=2)
    cache = start(memory="1MiB", size="1GiB", policy="learned")
    assert get(cache, "other") is None
    for _ in range(2):
        assert np.array_equal(get(cache, "x")["y"], vector(1))
    stats, disk = cache.stats(), cache.disk_stats()
    assert (stats.hits, stats.misses, stats.saved_ns) == (2, 1, 4 * 10**9)
    assert (disk.hits, disk.misses, disk.errors, disk.writes, disk.entries) == (1, 1, 0, 0, 1)
    assert (disk.healthy, disk.capacity, cache.remote_stats()) == (True, 1 << 30, None)


def test_another_model_version_or_shape_misses(start):
    with start() as first:
        put(first, np.zeros((2, 3)), "answer", version=1)
    cache = start()
    assert get(cache, np.zeros((2, 3)), version="1") == "answer"
    assert get(cache, np.zeros((2, 3)), version=2) is None
    assert get(cache, np.zeros((2, 3)), model="n", version=1) is None
    assert get(cache, np.zeros((3, 2)), version=1) is None


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("size", [0, 16_000, 3_000_000])
def test_a_response_may_be_larger_than_memory(start, warnings_logged, exact, size):
    data = np.random.default_rng(size).bytes(size)
    with start(exact=exact) as first:
        assert put(first, data, data[::-1])
    assert (get(start(exact=exact), data), warnings_logged()) == (data[::-1], [])


def test_a_write_is_found_while_it_is_still_queued(start, held_back):
    cache = start()
    with held_back(cache):
        put(cache, "x", "answer")
        assert cache.evict() == 1
        assert get(cache, "x") == "answer"


def test_a_later_put_replaces_what_only_the_disk_has(start, folder):
    for answer in ("old", "new"):
        with start() as cache:
            put(cache, "x", answer)
    assert get(start(), "x") == "new"
    assert query(folder, "SELECT entries FROM state") == [(1,)]


@pytest.mark.parametrize("joined", [True, False], ids=["joined", "old-sqlite"])
def test_a_batch_of_rows_is_one_query(start, reads, monkeypatch, joined):
    if not joined:
        monkeypatch.setattr(entries, "_JOINED", entries._EACH)
    computed = []

    def embed(numbers):
        computed.append(numbers)
        return np.stack([vector(number) for number in numbers])

    with start() as first:
        first.memoize_rows("numbers", version=1)(embed)(list(range(0, 600, 2)))
    cached, wanted = start().memoize_rows("numbers", version=1)(embed), [*range(600), 4, 5]
    reads.clear()
    assert np.array_equal(cached(wanted), np.stack([vector(number) for number in wanted]))
    assert (len(reads), computed[1:]) == (1, [list(range(1, 600, 2))])
    assert (cached.cache_info().hits, cached.cache_info().misses) == (301, 301)


def test_rows_that_are_too_large_to_join_are_read_one_by_one(start):
    cache = start()
    cached = cache.memoize_rows("xs", version=1)(lambda xs: [vector(x) for x in xs])
    cached([1, 2, 3])
    assert cache.flush() and cache.evict(3) == 3
    with (reader := cache._tiers.disk._storage.database._readers[0]).lock:
        reader.db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 4000)
    assert np.array_equal(cached([1, 2, 3]), [vector(1), vector(2), vector(3)])
    assert (cached.cache_info().hits, cache.stats().errors) == (3, 0)


def test_rows_whose_output_depends_on_padding_keep_it_in_their_keys(start):
    calls = []

    def per_token(ids, mask):
        calls.append(ids.shape[1])
        return ids * 2

    for width in (3, 3, 4):
        with start() as cache:
            ids = np.pad([[1, 2]], [(0, 0), (0, width - 2)])
            cached = cache.memoize_rows("ids", mask="mask", version=1)(per_token)
            assert np.array_equal(cached(ids, (ids > 0).astype(int)), ids * 2)
    assert calls == [3, 4]


def test_functions_and_streams_are_not_run_again(start):
    calls = []

    def double(x):
        calls.append(x)
        return 2 * x

    def letters(text):
        calls.append(text)
        yield from text

    for _ in range(2):
        with start() as cache:
            assert cache.memoize(depends_on=[])(double)(4) == 8
            assert list(cache.memoize(version=1)(letters)("ab")) == ["a", "b"]
            assert cache.get_or_compute(cache.key(5, model="m"), lambda: double(5)) == 10
    assert calls == [4, "ab", 5]


def test_async_calls_read_on_another_thread(start, reads):
    async def one(x):
        return 2 * x

    async def rows(xs):
        return [2 * x for x in xs]

    async def stream(x):
        yield x

    async def run(cache):
        return (
            await cache.memoize(version=1)(one)(1),
            await cache.memoize_rows("xs", version=1)(rows)([1, 2]),
            [item async for item in cache.memoize(version=1)(stream)(3)],
            await cache.aget_or_compute(cache.key(4, model="m"), lambda: one(4)),
        )

    for hits in (0, 5):
        with start() as cache:
            assert asyncio.run(run(cache)) == (2, [2, 4], [3], 8)
            assert cache.disk_stats().hits == hits
    assert len(reads) == 8
    assert threading.main_thread() not in reads


def test_a_wrapped_model_needs_no_version(start):
    from sklearn.linear_model import LinearRegression

    x = np.arange(4.0).reshape(4, 1)
    for slope, hits in ((2, 0), (2, 4), (3, 0)):
        with start() as cache:
            model = cache.wrap(LinearRegression().fit(x, slope * x[:, 0]))
            assert np.allclose(model.predict(x), slope * x[:, 0])
            assert cache.disk_stats().hits == hits


def test_memoize_needs_a_version_or_dependencies(start):
    cache = start()
    for decorate in (cache.memoize, lambda f: cache.memoize_rows("x", model="m")(f)):
        with pytest.raises(ValueError, match="needs version= or depends_on="):
            decorate(lambda x: x)


def test_a_ttl_runs_while_no_process_does(start):
    with start(ttl=0.05) as first:
        put(first, "default", 1)
        put(first, "long", 2, ttl=3600)
    time.sleep(0.06)
    cache = start()
    assert (get(cache, "default"), get(cache, "long"), cache.stats().errors) == (None, 2, 0)
    eventually(lambda: cache.disk_stats().entries == 1)


def test_memory_keeps_an_entry_only_for_the_rest_of_its_ttl(start):
    with start() as first:
        put(first, "x", 1, ttl=0.5)
        expired_by = time.monotonic() + 0.5
    cache = start()
    while (asked_at := time.monotonic()) and get(cache, "x"):
        assert asked_at < expired_by + 0.05


def test_a_copy_of_the_cache_uses_the_same_folder(start, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with sc.Cache("1MiB", disk=sc.Disk("cache", size="8MiB")) as cache:
        assert fill(cache, [1])
        monkeypatch.chdir("/")
        with pickle.loads(pickle.dumps(cache)) as unpickled, copy.deepcopy(cache) as copied:
            assert found(unpickled, [1]) == found(copied, [1]) == [1]
        assert f"disk=Disk('{tmp_path}/cache', size='8MiB')" in repr(cache)


def test_an_entry_whose_class_is_missing_is_a_counted_miss(start, folder, run_python):
    run_python(
        """
        import dataclasses, sys, servecore as sc
        Point = dataclasses.make_dataclass("Point", ["x"])
        cache = sc.Cache("1MiB", disk=sc.Disk(sys.argv[1], size="8MiB"))
        cache.put(cache.key("x", model="m"), Point(1))
        """,
        folder,
    )
    cache = start()
    assert get(cache, "x") is None
    assert (cache.stats().errors, cache.disk_stats().errors, cache.disk_stats().entries) == (
        1,
        1,
        1,
    )


def test_threads_read_and_write_at_once(start, threads):
    cache = start()

    def work(first):
        fill(cache, range(first, first + 200))
        return len(found(cache, range(first, first + 200)))

    assert threads.map(work, range(0, 1200, 200)) == [200] * 6


def test_an_abandoned_cache_writes_what_it_has_and_stops_its_threads(folder, start):
    before = set(threading.enumerate())
    cache = sc.Cache("1MiB", disk=sc.Disk(folder, size="8MiB"))
    put(cache, "x", "answer")
    del cache
    for thread in set(threading.enumerate()) - before:
        thread.join(DEADLINE)
        assert not thread.is_alive()
    assert get(start(), "x") == "answer"

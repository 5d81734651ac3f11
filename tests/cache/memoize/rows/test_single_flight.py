"""Batches that overlap in time share the rows that they have in common."""

import asyncio
import collections
import random
import threading
import time

import pytest
from waiting import DEADLINE


@pytest.fixture
def seen():
    return []


@pytest.fixture
def overlap(cache, threads, seen):
    """Start each batch while those before it are computing, then let all finish."""
    release = threading.Event()

    @cache.memoize_rows("ids")
    def invert(ids):
        seen.append(ids)
        assert release.wait(DEADLINE)
        return [12 // n for n in ids]

    def overlap(*batches):
        calls = []
        for batch in batches:
            calls.append(threads.start(invert, batch))
            threads.settle()
        release.set()
        return [type(call.exception()) if call.exception() else call.result() for call in calls]

    return overlap


def test_shared_row_is_computed_once(overlap, seen):
    assert overlap([1, 2], [3, 2, 4, 2], [4, 1]) == [[12, 6], [4, 6, 3, 6], [3, 12]]
    assert seen == [[1, 2], [3, 4]]


def test_failure_of_a_batch_within_mine_reaches_me(overlap, seen):
    assert overlap([0, 1], [1, 2, 0]) == [ZeroDivisionError] * 2
    assert seen == [[0, 1], [2]]


def test_failure_that_may_lie_in_anothers_row_does_not_reach_me(overlap, seen):
    assert overlap([0, 1], [1, 2]) == [ZeroDivisionError, [12, 6]]
    assert seen == [[0, 1], [2], [1]]


def test_row_that_was_not_delivered_is_computed_by_one_of_its_waiters(overlap, seen):
    assert overlap([0, 1], [1], [1], [1]) == [ZeroDivisionError, [12], [12], [12]]
    assert seen == [[0, 1], [1]]


def test_batches_in_any_order_compute_each_row_once_and_never_deadlock(cache, threads):
    computed = []

    def negate(ids):
        computed.extend(ids)
        time.sleep(0.001)
        return [-n for n in ids]

    async def anegate(ids):
        await asyncio.sleep(0)
        return negate(ids)

    anegate.__qualname__ = negate.__qualname__
    plain, awaited = map(cache.memoize_rows("ids", version=1), (negate, anegate))

    async def together(batches):
        return await asyncio.gather(*map(awaited, batches))

    def work(seed):
        rng = random.Random(seed)
        for start in range(0, 400, 10):
            batches = [rng.sample(range(start, start + 20), 8) for _ in range(2)]
            answers = asyncio.run(together(batches)) if seed % 2 else list(map(plain, batches))
            assert answers == [[-n for n in batch] for batch in batches]

    threads.map(work, range(6))
    assert set(collections.Counter(computed).values()) == {1}

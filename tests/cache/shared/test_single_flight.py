"""Processes that miss together share one computation, and none waits for one that cannot end."""

import asyncio
import contextlib
import os
import signal
import time

import pytest
from children import (
    Fork,
    PipeSemaphore,
    fork_and_hold,
    in_fork,
    is_runnable,
    isolated,
    map_in_forks,
)
from segments import SIZE
from waiting import eventually

import servecore as sc

ENTRY_POINTS = ["memoize", "async rows"] + [
    pytest.param(entry_point, marks=pytest.mark.slow)
    for entry_point in ["get_or_compute", "aget_or_compute", "async memoize", "rows"]
]
each_entry_point = pytest.mark.parametrize("entry_point", ENTRY_POINTS)


def attach(name, flight_timeout=3600):
    """The default timeout is so long that a waiter cannot pass a test by giving up."""
    return sc.Cache(SIZE, shared=name, flight_timeout=flight_timeout)


def ask(cache, entry_point, compute):
    """Make the one request that these tests share."""

    def predict(batch):
        return [compute()]

    async def async_predict(batch):
        return predict(batch)

    key, identity = cache.key(0, model="m", version=1), {"model": "m", "version": 1}
    whole, rows = cache.memoize(**identity), cache.memoize_rows("batch", **identity)
    return {
        "get_or_compute": lambda: [cache.get_or_compute(key, compute)],
        "aget_or_compute": lambda: [asyncio.run(cache.aget_or_compute(key, compute))],
        "memoize": lambda: whole(predict)([0]),
        "async memoize": lambda: asyncio.run(whole(async_predict)([0])),
        "rows": lambda: rows(predict)([0]),
        "async rows": lambda: asyncio.run(rows(async_predict)([0])),
    }[entry_point]()[0]


class Leader(Fork):
    """A process that has begun the computation. After `finish`, it computes `ending()`."""

    def __init__(self, cache, entry_point, ending=lambda: "leader's"):
        computing, self._finish = PipeSemaphore(), PipeSemaphore()

        def compute():
            computing.release()
            self._finish.acquire()
            return ending()

        def run():
            with pytest.raises(ArithmeticError) if ending is fail else contextlib.nullcontext():
                ask(cache, entry_point, compute)
            signal.pause()  # Its exit must not be what frees the waiters.

        super().__init__(run)
        computing.acquire()

    def finish(self):
        self._finish.release()


def fail():
    raise ArithmeticError


def waiters(cache, entry_point, count=3):
    """Return processes that have missed and are waiting. A waiter that computes returns its pid."""
    misses = cache.stats().misses + count
    children = [Fork(ask, cache, entry_point, os.getpid) for _ in range(count)]
    eventually(lambda: cache.stats().misses >= misses)
    for child in children:
        eventually(lambda child=child: not is_runnable(child.pid))  # it has started to wait
    return children


@each_entry_point
@isolated
def test_waiters_get_the_leaders_answer(name, entry_point):
    cache = attach(name)
    leader = Leader(cache, entry_point)
    waiting = waiters(cache, entry_point)
    leader.finish()
    assert [waiter.result() for waiter in waiting] == ["leader's"] * 3
    assert (cache.stats().inserts, cache.stats().misses) == (1, 4)


@each_entry_point
@isolated
def test_waiters_compute_when_the_leader_is_killed(name, entry_point):
    cache = attach(name)
    leader = Leader(cache, entry_point)
    waiting = waiters(cache, entry_point)
    leader.kill()
    assert {waiter.result() for waiter in waiting} <= {waiter.pid for waiter in waiting}


@each_entry_point
@pytest.mark.parametrize("why", ["raises", "is too large"])
@isolated
def test_waiter_computes_when_the_leader_stores_nothing(name, entry_point, why):
    cache = attach(name)
    leader = Leader(cache, entry_point, fail if why == "raises" else lambda: bytes(2 * SIZE))
    (waiter,) = waiters(cache, entry_point, 1)
    leader.finish()
    assert waiter.result() == waiter.pid
    leader.kill()


@each_entry_point
@isolated
def test_waiter_computes_when_the_leader_outlasts_flight_timeout(name, entry_point):
    Leader(attach(name), entry_point)
    began = time.monotonic()
    assert ask(attach(name, flight_timeout=0.05), entry_point, lambda: "own") == "own"
    assert time.monotonic() - began >= 0.05


@each_entry_point
@isolated
def test_caller_after_an_invalidation_does_not_join_an_older_computation(name, entry_point):
    cache = attach(name)
    Leader(cache, entry_point)
    cache.invalidate("m")
    assert in_fork(ask, cache, entry_point, lambda: "new") == "new"


@isolated
def test_async_waiter_lets_its_loop_run(name):
    cache = attach(name)
    leader = Leader(cache, "get_or_compute")

    async def main():
        asyncio.get_running_loop().call_later(0.05, leader.finish)
        return await cache.aget_or_compute(cache.key(0, model="m", version=1), os.getpid)

    assert asyncio.run(main()) == "leader's"


@isolated
def test_cancelled_leader_frees_the_key_for_other_processes(name):
    cache = attach(name)

    async def give_up():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await cache.aget_or_compute(
                    cache.key(0, model="m", version=1), asyncio.Event().wait
                )

    leader = fork_and_hold(lambda: asyncio.run(give_up()))
    assert in_fork(ask, cache, "get_or_compute", lambda: "own") == "own"
    leader.kill()


@isolated
def test_child_of_a_killed_leader_does_not_keep_its_flight_alive(name):
    cache, forked = attach(name), PipeSemaphore()

    def fork_and_hang():
        Fork(signal.pause)
        forked.release()
        signal.pause()

    leader = Fork(ask, cache, "get_or_compute", fork_and_hang)
    forked.acquire()
    (waiter,) = waiters(cache, "get_or_compute", 1)
    leader.kill()
    assert waiter.result() == waiter.pid


@isolated
def test_overlapping_batches_compute_each_row_once(name):
    def work(batch):
        computed = []

        @attach(name).memoize_rows("xs", model="m", version=1)
        def negate(xs):
            computed.extend(xs)
            time.sleep(0.05)
            return [-x for x in xs]

        assert negate(batch) == [-x for x in batch]
        return computed

    batches = [[0, 1, 2, 3], [5, 4, 3, 2], [4, 5, 6, 7], [1, 0, 7, 6]]
    assert sorted(x for computed in map_in_forks(work, batches) for x in computed) == list(range(8))

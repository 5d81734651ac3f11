"""Processes that miss together share one computation, and none waits for one that cannot end."""

import asyncio
import contextlib
import os
import signal
import time

import pytest
from processes import Child, Gate, at_once, in_child, isolated, parked, results, wait_until
from segments import SIZE

import servecore as sc

WAYS = ["get_or_compute", "aget_or_compute", "memoize", "async memoize", "rows", "async rows"]
each_way = pytest.mark.parametrize("way", WAYS)


def attach(name, flight_timeout=3600):
    """By default, no waiter gets through a test by giving up."""
    return sc.Cache(SIZE, shared=name, flight_timeout=flight_timeout)


def ask(cache, way, compute):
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
    }[way]()[0]


class Owner(Child):
    """A process in the middle of the computation, which ends with `ending()` when told to."""

    def __init__(self, cache, way, ending=lambda: "owner's"):
        computing, self._finish = Gate(), Gate()

        def compute():
            computing.open()
            self._finish.wait()
            return ending()

        def run():
            with pytest.raises(ArithmeticError) if ending is fail else contextlib.nullcontext():
                ask(cache, way, compute)
            signal.pause()  # Its exit must not be what frees the waiters.

        super().__init__(run)
        computing.wait()

    def finish(self):
        self._finish.open()


def fail():
    raise ArithmeticError


def waiters(cache, way, count=3):
    """Return processes that have missed. One that computes answers with its pid."""
    misses = cache.stats().misses + count
    children = [Child(ask, cache, way, os.getpid) for _ in range(count)]
    wait_until(lambda: cache.stats().misses >= misses)
    time.sleep(0.02)  # from the miss to the wait
    return children


@each_way
@isolated
def test_waiters_get_the_owners_answer(name, way):
    cache = attach(name)
    owner = Owner(cache, way)
    waiting = waiters(cache, way)
    owner.finish()
    assert results(waiting) == ["owner's"] * 3
    assert (cache.stats().inserts, cache.stats().misses) == (1, 4)


@each_way
@isolated
def test_waiters_compute_when_the_owner_is_killed(name, way):
    cache = attach(name)
    owner = Owner(cache, way)
    waiting = waiters(cache, way)
    owner.kill()
    assert set(results(waiting)) <= {waiter.pid for waiter in waiting}


@each_way
@pytest.mark.parametrize("why", ["raises", "is too large"])
@isolated
def test_waiter_computes_when_the_owner_stores_nothing(name, way, why):
    cache = attach(name)
    owner = Owner(cache, way, fail if why == "raises" else lambda: bytes(2 * SIZE))
    (waiter,) = waiters(cache, way, 1)
    owner.finish()
    assert waiter.result() == waiter.pid
    owner.kill()


@each_way
@isolated
def test_waiter_computes_when_the_owner_outlasts_flight_timeout(name, way):
    Owner(attach(name), way)
    began = time.monotonic()
    assert ask(attach(name, flight_timeout=0.05), way, lambda: "own") == "own"
    assert time.monotonic() - began >= 0.05


@each_way
@isolated
def test_caller_after_an_invalidation_does_not_join_an_older_computation(name, way):
    cache = attach(name)
    Owner(cache, way)
    cache.invalidate("m")
    assert in_child(ask, cache, way, lambda: "new") == "new"


@isolated
def test_async_waiter_lets_its_loop_run(name):
    cache = attach(name)
    owner = Owner(cache, "get_or_compute")

    async def main():
        asyncio.get_running_loop().call_later(0.05, owner.finish)
        return await cache.aget_or_compute(cache.key(0, model="m", version=1), os.getpid)

    assert asyncio.run(main()) == "owner's"


@isolated
def test_cancelled_owner_frees_the_key_for_other_processes(name):
    cache = attach(name)

    async def give_up():
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0.01):
                await cache.aget_or_compute(
                    cache.key(0, model="m", version=1), asyncio.Event().wait
                )

    owner = parked(lambda: asyncio.run(give_up()))
    assert in_child(ask, cache, "get_or_compute", lambda: "own") == "own"
    owner.kill()


@isolated
def test_child_of_a_killed_owner_does_not_keep_its_flight_alive(name):
    cache, forked = attach(name), Gate()

    def fork_and_hang():
        Child(signal.pause)
        forked.open()
        signal.pause()

    owner = Child(ask, cache, "get_or_compute", fork_and_hang)
    forked.wait()
    (waiter,) = waiters(cache, "get_or_compute", 1)
    owner.kill()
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
    assert sorted(x for computed in at_once(work, batches) for x in computed) == list(range(8))

"""A process that is stopped while it holds the lock costs the others their puts, but no hit."""

import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from children import Fork, PipeSemaphore, in_fork, isolated
from segments import SIZE, assert_no_capacity_lost, borrow, get, is_answer, overwrite, put
from waiting import eventually

import servecore as sc

# If each of this many calls waited 0.25 s for the lock, the test would miss its deadline.
CALLS = 1000


def stall(cache):
    """Return a process that is stopped inside the lock of a cache that holds "kept"."""
    rng, started, probes = random.Random(0), PipeSemaphore(), itertools.count()

    def churn():
        keys = [cache.key(number, model="churn") for number in range(50)]
        started.release()
        while True:
            for key in keys:
                cache.put(key, None)
            for key in keys:
                cache.delete(key)

    def caught():
        holder.resume()
        time.sleep(rng.uniform(0, 0.001))
        holder.stop()
        return not put(cache, next(probes), None, model="probe", ttl=0.001)

    assert put(cache, "kept", "answer")
    holder = Fork(churn)
    started.acquire()
    eventually(caught)
    return holder


@isolated
def test_stalled_lock_costs_only_puts_until_its_holder_resumes(name):
    cache = sc.Cache(SIZE, shared=name)
    rows = cache.memoize_rows("xs", model="m", version=1)(lambda xs: [-x for x in xs])
    rows([1, 2])
    holder = stall(cache)
    before = cache.stats("m")
    for number in range(CALLS):
        assert get(cache, "kept") == "answer"
        assert rows([2, 1]) == [-2, -1]
        assert put(cache, number, "refused") is False
    after = cache.stats("m")
    assert (after.hits, after.misses) == (before.hits + 3 * CALLS, before.misses)
    assert after.rejected == before.rejected + CALLS

    holder.resume()
    assert get(cache, 0) is None
    eventually(lambda: put(cache, 0, "stored"))


@isolated
def test_borrowing_during_a_stall_gets_a_copy(name):
    cache = sc.Cache(SIZE, shared=name)
    view = borrow(cache, 2)
    stall(cache)
    found = get(cache, 2, copy=False)
    assert is_answer(found, 2)
    assert not np.shares_memory(found, view)


@isolated
def test_requests_are_still_answered_during_a_stall(name):
    cache = sc.Cache(SIZE, shared=name, flight_timeout=3600)
    whole = cache.memoize(model="m", version=1)(lambda x: -x)
    rows = cache.memoize_rows("xs", model="m", version=1)(lambda xs: [-x for x in xs])
    stall(cache)
    for x in range(CALLS):
        assert cache.get_or_compute(cache.key(x, model="m"), lambda: "computed") == "computed"
        assert (whole(x), rows([x, 1])) == (-x, [-x, -1])


@pytest.mark.slow  # waits out the real 2 s timeout
@isolated
def test_removals_time_out_during_a_stall_and_do_not_seem_to_succeed(name):
    cache = sc.Cache(SIZE, shared=name)
    key = cache.key("kept", model="m")
    holder = stall(cache)
    removals = [(cache.invalidate, "m"), (cache.delete, key), (cache.clear,), (cache.evict,)]
    with ThreadPoolExecutor(len(removals)) as pool:
        for call in [pool.submit(*removal) for removal in removals]:
            with pytest.raises(TimeoutError):
                call.result()
    holder.kill()
    cache.invalidate("m")
    assert cache.put(key, "stale") is False
    assert_no_capacity_lost(cache, name)


@isolated
def test_worker_that_starts_during_a_stall_hits_and_can_close(name):
    def start():
        with sc.Cache(SIZE, shared=name) as cache:
            return get(cache, "kept")

    cache = sc.Cache(SIZE, shared=name)
    cache.invalidate("m")  # so that its epoch is not the first
    stall(cache)
    assert in_fork(start) == "answer"


@isolated
def test_killing_the_holder_loses_no_other_entry(name):
    cache = sc.Cache(SIZE, shared=name)
    assert all(put(cache, number, -number) for number in range(100))
    stall(cache).kill()
    assert put(cache, "after", "the kill")
    assert all(get(cache, number) == -number for number in range(100))


@isolated
def test_views_dropped_or_inherited_during_a_stall_are_neither_lost_nor_harmed(name):
    cache, overwritten = sc.Cache(SIZE, shared=name), PipeSemaphore()
    views = [borrow(cache, 3)]
    holder = stall(cache)

    def check():
        overwritten.acquire()
        return is_answer(views[0], 3)

    child = Fork(check)
    views.clear()
    holder.kill()
    overwrite(cache)
    overwritten.release()
    assert child.result()
    assert_no_capacity_lost(cache, name)

"""A process that is stopped while it holds the lock costs the others misses, and no more."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from children import Fork, PipeSemaphore, in_fork, isolated
from segments import SIZE, assert_no_capacity_lost, borrow, get, is_answer, overwrite, put
from waiting import eventually

import servecore as sc

# If each of this many calls waited 0.25 s for the lock, the test would miss its deadline.
CALLS = 1000


def stall(cache):
    """Return a process that is stopped inside the lock of a cache that holds "kept"."""
    rng, started = random.Random(0), PipeSemaphore()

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
        return get(cache, "kept") is None

    assert put(cache, "kept", "answer")
    holder = Fork(churn)
    started.acquire()
    eventually(caught)
    return holder


@isolated
def test_stalled_lock_costs_counted_misses_until_its_holder_resumes(name):
    cache = sc.Cache(SIZE, shared=name)
    holder = stall(cache)
    before = cache.stats()
    for number in range(CALLS):
        assert get(cache, "kept") is None
        assert put(cache, number, "refused") is False
    assert cache.stats().misses == before.misses + CALLS
    assert cache.stats().hits == before.hits

    holder.resume()
    eventually(lambda: get(cache, "kept") == "answer")
    assert cache.stats().misses >= before.misses + CALLS
    assert get(cache, 0) is None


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
def test_key_made_during_a_stall_stores_nothing_but_still_deletes(name):
    cache = sc.Cache(SIZE, shared=name)
    cache.invalidate("m")  # so that its epoch is not the first
    holder = stall(cache)
    newcomer = sc.Cache(SIZE, shared=name)
    kept, other = (newcomer.key(request, model="m") for request in ("kept", "other"))
    holder.resume()
    eventually(lambda: get(cache, "kept") == "answer")
    assert (newcomer.delete(other), newcomer.delete(kept)) == (False, True)
    assert newcomer.put(other, "of an unknown epoch") is False
    assert get(cache, "kept") is None


@isolated
def test_worker_can_start_and_close_during_a_stall(name):
    def start():
        with sc.Cache(SIZE, shared=name) as cache:
            return get(cache, "kept", default="missed")

    stall(sc.Cache(SIZE, shared=name))
    assert in_fork(start) == "missed"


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

"""An entry's cost is what computing it took, without the time spent waiting."""

import math
import threading
import time

import numpy as np
import pytest
from waiting import DEADLINE

PAUSE = 0.05


def cost_of_hit(cache, hit):
    before = cache.stats().saved_ns
    hit()
    return (cache.stats().saved_ns - before) / 1e9


@pytest.mark.parametrize("cost", [0.25, 0, 2, np.float32(0.5)])
def test_stated_cost_replaces_the_measured_one(cache, cost):
    key = cache.key(1, model="m")
    cache.get(key)
    cache.put(key, "answer", cost=cost)
    assert cost_of_hit(cache, lambda: cache.get(key)) == pytest.approx(cost)


@pytest.mark.parametrize("cost", [-1, math.nan, math.inf, 1e7, "1", True])
def test_impossible_cost_is_refused(cache, cost):
    with pytest.raises((TypeError, ValueError), match="cost must be"):
        cache.put(cache.key(1, model="m"), "answer", cost=cost)
    assert len(cache) == 0


def test_row_gets_its_share_of_the_batch(cache):
    rows = cache.memoize_rows("x")(lambda x: time.sleep(PAUSE) or x)
    started = time.monotonic()
    rows([1, 2, 3, 4])
    elapsed = time.monotonic() - started
    assert PAUSE / 4 <= cost_of_hit(cache, lambda: rows([3])) <= elapsed / 4


def test_stream_does_not_count_its_readers_time(cache):
    @cache.memoize
    def items():
        for n in range(2):
            time.sleep(PAUSE)
            yield n

    started = time.monotonic()
    for _ in items():
        time.sleep(PAUSE)
    elapsed = time.monotonic() - started
    assert 2 * PAUSE <= cost_of_hit(cache, lambda: list(items())) <= elapsed - 2 * PAUSE


def test_waiting_for_a_leader_that_gave_up_does_not_count(cache, threads):
    leading, released = threading.Event(), threading.Event()

    class Interrupt(BaseException):
        pass

    def give_up():
        leading.set()
        released.wait(DEADLINE)
        raise Interrupt

    def lead():
        with pytest.raises(Interrupt):
            cache.get_or_compute(cache.key(1, model="m"), give_up)

    threads.start(lead)
    assert leading.wait(DEADLINE)
    key = cache.key(1, model="m")
    follower = threads.start(cache.get_or_compute, key, lambda: "answer")
    threads.settle()
    released_at = time.monotonic()
    released.set()
    follower.result()
    elapsed = time.monotonic() - released_at
    assert 0 < cost_of_hit(cache, lambda: cache.get(key)) <= elapsed

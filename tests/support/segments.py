"""Helpers for the tests of shared caches: what to store, and how to check for leaked memory."""

import bisect
from pathlib import Path

import numpy as np

import servecore as sc

SIZE = 1 << 20
SHM = Path("/dev/shm")


def files_of(name):
    return sorted(SHM.glob(f"*{name}*"))


def put(cache, request, response, *, model="m", version=None, **options):
    return cache.put(cache.key(request, model=model, version=version), response, **options)


def get(cache, request, *, model="m", version=None, **options):
    return cache.get(cache.key(request, model=model, version=version), **options)


def answer(number):
    """Return an array of 64 bytes to 80 kB that has no element in common with another number's."""
    return np.arange((8, 100, 1500, 10_000)[number % 4]) + (number << 20)


def is_answer(found, number):
    return np.array_equal(found, answer(number))


def borrow(cache, number):
    assert put(cache, number, answer(number))
    view = get(cache, number, copy=False)
    assert np.shares_memory(view, get(cache, number, copy=False))
    return view


def overwrite(cache):
    """Write over all the memory that nobody has pinned."""
    cache.clear()
    for number in range(2 * SIZE // 4096):
        assert put(cache, number, b"\xff" * 4096, model="filler")


def measure_capacity(cache):
    """Empty a cache. Return the largest response that it stores, and how many views it can lend."""

    def refuses(size):
        cache.clear()
        return not put(cache, "large", bytes(size))

    largest = bisect.bisect_left(range(SIZE), True, key=refuses) - 1
    cache.clear()
    views = [borrow(cache, 0)]
    while np.shares_memory(views[0], view := get(cache, 0, copy=False)):
        views.append(view)
    return largest, len(views)


def capacity_when_new(name):
    with sc.Cache(SIZE, shared=f"{name}-new") as new:
        largest, views = measure_capacity(new)
    sc.Cache.unlink(f"{name}-new")
    assert largest > SIZE // 2
    return largest, views


def assert_pinned(cache, name):
    """Assert that some memory of a cache of SIZE bytes stays pinned when a put needs all of it."""
    largest, _ = capacity_when_new(name)
    assert not put(cache, "large", bytes(largest))


def assert_no_capacity_lost(cache, name):
    """Assert that a cache of SIZE bytes can hold and lend as much as a new one."""
    largest, views = capacity_when_new(name)
    cache.clear()
    assert put(cache, "large", bytes(largest))
    assert measure_capacity(cache) == (largest, views)
    cache.clear()
    assert (len(cache), cache.stats().used_bytes) == (0, 0)


def reply_to_greeting(cache):
    """The job of a spawned worker, which must be able to import it."""
    assert put(cache, "reply", get(cache, "greeting") + " to you")

"""A device cache keeps tensors in one allocation, under the host cache's rules."""

import copy
import pickle
import time

import fake_driver
import pytest
from samples import KIB, assert_holds, get, on_device, put, random_array

import servecore as sc

QUARTER = 64 * KIB


def held(cache, requests=range(10)):
    return [request for request in requests if get(cache, request) is not None]


@pytest.fixture
def full_arena(arena):
    for request in range(4):
        assert put(arena, request, on_device(random_array(QUARTER, seed=request)))
    return arena


@pytest.mark.parametrize(("name", "number"), [("cuda", 0), ("cuda:0", 0), ("cuda:1", 1)])
def test_arena_is_one_allocation_of_its_size_on_its_device(name, number):
    with fake_driver.counting() as calls:
        cache = sc.Cache("1MiB", device=name)
        for request in range(20):
            assert put(cache, request, on_device(random_array(100 * KIB), number))
    assert (calls["cuMemAlloc"], calls["live device bytes"]) == (1, 1024 * KIB)
    assert (calls["bytes to host"], cache.stats().capacity) == (0, 1024 * KIB)
    assert_holds(get(cache, 19), random_array(100 * KIB), number)


def test_used_bytes_are_the_arenas_in_granules(arena):
    put(arena, 0, on_device(random_array(513)))
    put(arena, 1, [random_array(10 * KIB), on_device(random_array(10 * KIB), 1)])
    assert (arena.stats().used_bytes, len(arena)) == (1024 + 10 * KIB, 2)
    arena.evict(2)
    assert arena.stats().used_bytes == 0


def test_least_recently_used_entry_makes_room(full_arena):
    assert_holds(get(full_arena, 0), random_array(QUARTER))
    assert put(full_arena, 4, on_device(random_array(QUARTER, seed=4)))
    assert (held(full_arena), full_arena.stats().evictions) == ([0, 2, 3, 4], 1)
    for request in 0, 2, 3, 4:
        assert_holds(get(full_arena, request), random_array(QUARTER, seed=request))


def test_freed_neighbours_merge_to_hold_a_tensor_as_large_as_the_arena(full_arena):
    assert put(full_arena, 4, on_device(random_array(4 * QUARTER)))
    assert held(full_arena) == [4]
    assert_holds(get(full_arena, 4), random_array(4 * QUARTER))


@pytest.mark.parametrize(
    "sizes", [(4 * QUARTER + 1, 0), (QUARTER, 17 * KIB * KIB)], ids=["arena", "host side"]
)
def test_put_that_cannot_fit_evicts_nothing(full_arena, sizes):
    assert put(full_arena, 4, [on_device(random_array(sizes[0])), bytes(sizes[1])]) is False
    stats = full_arena.stats()
    assert (stats.rejected, stats.evictions, stats.used_bytes) == (1, 0, 4 * QUARTER)
    assert held(full_arena) == [0, 1, 2, 3]


def test_put_that_borrowed_entries_leave_no_room_for_evicts_nothing(arena):
    for request in range(4):
        put(arena, request, [random_array(KIB), on_device(random_array(QUARTER))])
    borrowed = [get(arena, request, copy=False) for request in (1, 2)]
    large = on_device(random_array(2 * QUARTER + 1))
    assert put(arena, 4, large) is False
    assert held(arena) == [0, 1, 2, 3]
    del borrowed
    assert put(arena, 4, large)


def test_host_side_is_bounded_and_its_evictions_free_the_arena(arena):
    for request in range(6):
        assert put(arena, request, [bytes(5 * KIB * KIB), on_device(random_array(KIB))])
    assert (len(arena), arena.stats().used_bytes) == (3, 3 * KIB)


def test_expired_entry_gives_back_its_part_of_the_arena(arena):
    key = arena.key(0, model="m")
    arena.put(key, on_device(random_array(KIB)), ttl=0.001)
    time.sleep(0.02)
    assert (arena.get(key), arena.stats().used_bytes) == (None, 0)


@pytest.mark.parametrize("clone", [copy.copy, lambda cache: pickle.loads(pickle.dumps(cache))])
def test_copy_has_an_empty_arena_of_its_own(full_arena, clone):
    with fake_driver.counting() as calls:
        other = clone(full_arena)
    assert (calls["live device bytes"], len(other), len(full_arena)) == (4 * QUARTER, 0, 4)


def test_learned_policy_keeps_the_hot_tensors_through_a_scan():
    with sc.Cache(4 * QUARTER, device="cuda:0", policy="learned") as cache:
        for request in [*range(10)] * 20 + [*range(10, 200)]:
            if get(cache, request) is None:
                assert put(cache, request, on_device(random_array(4 * KIB, seed=request)))
        assert cache.stats().evictions > 100
        for request in range(10):
            assert_holds(get(cache, request), random_array(4 * KIB, seed=request))

"""A private host cache is never page-locked, since a fork would copy it. Its copies are staged."""

import cupy
import fake_driver
import numpy as np
import pytest
from samples import KIB, assert_holds, get, on_device, put, random_array

import servecore as sc

MIB = KIB * KIB


def test_private_cache_locks_only_what_its_copies_need():
    host = random_array(100 * KIB)
    with fake_driver.counting() as calls, sc.Cache("64MiB") as cache:
        for request in range(20):
            assert put(cache, request, on_device(host))
            assert_holds(get(cache, request), host)
    assert calls["cuMemHostRegister"] == calls["pageable copies"] == 0
    assert calls["live pinned bytes"] <= 256 * KIB


@pytest.mark.parametrize("count", [1, 6])
def test_shared_cache_is_locked_and_read_in_place(shared_cache, count):
    host = random_array(300 * KIB)
    assert put(shared_cache, 0, [on_device(host)] * count)
    assert fake_driver.counts()["live registered bytes"] > 3 * MIB
    with cupy.cuda.Stream(), fake_driver.counting() as calls:
        hits = [get(shared_cache, 0) for _ in range(8)]
        shared_cache.clear()
        assert put(shared_cache, 1, on_device(np.zeros(3 * MIB, np.uint8)))
        for hit in hits:
            assert_holds(hit[-1], host)
    assert calls["live pinned bytes"] <= 8 * 16 * KIB


@pytest.mark.slow
def test_large_responses_and_many_pending_hits_are_staged_in_bounded_memory():
    hosts = [random_array(3), np.arange(10 * MIB + 1), random_array(5), random_array(MIB + 1)]
    with sc.Cache("128MiB") as cache, fake_driver.counting() as calls:
        assert put(cache, "large", [on_device(host) for host in hosts])
        for found, host in zip(get(cache, "large"), hosts, strict=True):
            assert_holds(found, host)
        assert put(cache, "medium", on_device(hosts[1][: 2 * MIB]))
        for hit in [get(cache, "medium") for _ in range(10)]:
            assert_holds(hit, hosts[1][: 2 * MIB])
    assert calls["live pinned bytes"] <= (64 + 32) * MIB

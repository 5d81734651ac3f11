"""Random operations on several streams give the same answers as a dict would."""

import random
from collections import OrderedDict

import cupy
import fake_driver
import pytest
from samples import KIB, assert_holds, get, on_device, put, random_array


def response_to(request, generation):
    rng = random.Random(request * 1000 + generation)
    sizes = rng.choices([0, 1, 500, 3 * KIB, 9 * KIB], k=rng.choice([1, 2, 7]))
    return [
        (random_array(size, seed=rng.getrandbits(32)), int(rng.random() < 0.1)) for size in sizes
    ]


def run_traffic(cache, seed, requests, steps):
    """Check each hit only at the end, so that its copy stays pending under later operations."""
    rng, streams = random.Random(seed), [cupy.cuda.Stream() for _ in range(3)]
    stored, hits = {}, []
    for step in range(steps):
        request, action = rng.choice(requests), rng.random()
        with rng.choice(streams) as stream:
            if action < 0.05:
                stream.synchronize()
            elif action < 0.1:
                cache.evict()
            elif action < 0.2:
                cache.delete(cache.key(request, model="m"))
                stored.pop(request, None)
            elif (hit := get(cache, request)) is not None:
                hits.append((stream, hit, stored[request]))
            else:
                stored[request] = response_to(request, step)
                put(cache, request, [on_device(*part) for part in stored[request]])
    assert len(hits) > steps // 20
    for stream, hit, expected in hits:
        with stream:
            for found, part in zip(hit, expected, strict=True):
                assert_holds(found, *part)


def assert_empties(cache):
    fake_driver.finish_all()
    cache.evict(len(cache))
    assert cache.stats().used_bytes == 0


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_hits_are_what_was_stored(open_cache, seed):
    cache = open_cache("128KiB")
    run_traffic(cache, seed, range(20), steps=400)
    assert cache.stats().rejected == 0
    assert_empties(cache)


@pytest.mark.slow
def test_hits_are_what_was_stored_with_many_threads(open_cache, threads):
    cache = open_cache("256KiB")
    threads.map(lambda n: run_traffic(cache, n, range(n * 6, n * 6 + 6), steps=150), range(4))
    assert_empties(cache)


def test_arena_of_equal_entries_is_an_exact_lru(arena):
    rng, model = random.Random(0), OrderedDict()
    for step in range(400):
        request = rng.randrange(14)
        if request in model:
            model.move_to_end(request)
            assert_holds(get(arena, request), model[request])
            continue
        assert get(arena, request) is None
        model[request] = random_array(32 * KIB, seed=step)
        assert put(arena, request, cupy.asarray(model[request]))
        if len(model) > 8:
            model.popitem(last=False)
        assert arena.stats().used_bytes == len(model) * 32 * KIB

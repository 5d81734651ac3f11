"""The byte comparison catches requests whose digests collide.

Under a secret of zeros, XXH3 only adds up a lone byte's 64-byte stripes, so moving that byte by
one stripe within a block leaves the digest unchanged.
"""

import numpy as np
import pytest

import servecore as sc


def lone_byte(size, position):
    request = np.zeros(size, np.uint8)
    request[position] = 1
    return request


@pytest.fixture(
    params=[(600, False), (1024, False), (600, True), (1025, True), (200_000, True)], ids=str
)
def collision(request, monkeypatch):
    """A cache, and two requests that have one digest in it."""
    size, exact = request.param
    monkeypatch.setattr("servecore.cache.cache.new_secret", lambda: bytes(192))
    requests = lone_byte(size, 300), lone_byte(size, 364)
    with sc.Cache("4MiB", exact=exact) as cache:
        first, second = (cache.key(request, model="m") for request in requests)
        assert first._digest == second._digest
        yield cache, requests, (first, second)


def test_colliding_request_misses(collision):
    cache, _, (first, second) = collision
    cache.put(first, "first")
    assert first != second
    assert cache.get(second) is None
    assert cache.get(first) == "first"


def test_colliding_put_never_swaps_answers(collision):
    cache, _, (first, second) = collision
    cache.put(first, "first")
    stored = cache.put(second, "second")
    assert cache.get(second) == ("second" if stored else None)
    assert cache.get(first) in ("first", None)


def test_colliding_delete_removes_nothing(collision):
    cache, _, (first, second) = collision
    cache.put(first, "first")
    assert cache.delete(second) is False
    assert len(cache) == 1


def test_memoized_function_tells_colliding_arguments_apart(collision):
    cache, requests, _ = collision
    position = cache.memoize(lambda x: int(x.argmax()))
    assert [position(request) for request in requests * 2] == [300, 364, 300, 364]


def test_each_cache_has_a_secret_of_its_own(cache, small_cache):
    assert cache.key("x", model="m")._digest != small_cache.key("x", model="m")._digest

"""Device tensors are hashed on the device, and their device is part of the key."""

import cupy
import fake_driver
import numpy as np
import pytest
import xxhash
from samples import KIB, get, on_device, put, random_array
from xxh3_secret import DEFAULT_SECRET

from servecore import _core

LEAF = 16 * KIB
SIZES = [8, KIB, KIB + 8, 3 * LEAF + 8]


@pytest.mark.parametrize("size", SIZES)
def test_library_device_dtype_and_shape_are_each_part_of_the_key(each_cache, size):
    host = random_array(size)
    alike = [host.view(np.int8), host.view(np.float32), host.reshape(2, -1), host.reshape(-1, 2)]

    def requests():
        return [host, on_device(host), on_device(host, 1), *map(on_device, alike)]

    for number, request in enumerate(requests()):
        put(each_cache, request, number)
    assert [get(each_cache, request) for request in requests()] == list(range(7))


@pytest.mark.parametrize("size", SIZES)
def test_one_changed_bit_misses_wherever_it_is(each_cache, size):
    put(each_cache, cupy.asarray(random_array(size)), "stored")
    for offset in {0, size // 2, min(LEAF, size) - 1, size - 1}:
        changed = random_array(size)
        changed[offset] ^= 1
        assert get(each_cache, cupy.asarray(changed)) is None
    assert get(each_cache, cupy.asarray(random_array(size))) == "stored"


def test_empty_and_scalar_tensors_have_keys_of_their_own(each_cache):
    hosts = [random_array(shape) for shape in [(), (1,), (0,), (0, 2), (2, 0)]] + [
        random_array((), seed=1)
    ]
    for number, host in enumerate(hosts):
        put(each_cache, cupy.asarray(host), number)
    assert [get(each_cache, cupy.asarray(host)) for host in hosts] == list(range(6))


def test_each_tensor_of_a_request_keeps_its_position(each_cache):
    hosts = [random_array(size, seed=seed) for size in (16, 2 * KIB) for seed in range(3)]
    orders = [(0, 1, 2, 3, 4, 5), (1, 0, 2, 3, 4, 5), (0, 1, 2, 3, 5, 4), (0, 1, 1, 3, 4, 5)]
    for order in orders:
        put(each_cache, [cupy.asarray(hosts[n]) for n in order], order)
    assert [get(each_cache, [cupy.asarray(hosts[n]) for n in order]) for order in orders] == orders


@pytest.mark.parametrize(
    ("size", "exact", "launches", "to_host"),
    [(KIB, False, 0, KIB), (KIB + 1, False, 1, 0), (9 * LEAF, False, 1, 0), (LEAF, True, 0, LEAF)],
)
def test_input_reaches_the_host_only_to_be_compared(open_cache, size, exact, launches, to_host):
    cache, x = open_cache("1MiB", exact=exact), on_device(random_array(size))
    with fake_driver.counting() as calls:
        key = cache.key(x, model="m")
    assert (calls["hash_leaves"], calls["bytes to host"]) == (launches, to_host)
    cache.put(key, "stored")
    assert get(cache, cupy.asarray(random_array(size))) == "stored"
    assert get(cache, cupy.asarray(random_array(size, seed=1))) is None


@pytest.mark.parametrize("size", SIZES)
def test_key_sees_a_tensor_whose_kernel_is_still_queued(each_cache, size):
    expected = each_cache.key(on_device(random_array(size)), model="m")
    with cupy.cuda.Stream():
        x = cupy.asarray(random_array(size))
        key = each_cache.key(x, model="m")
        x.set(random_array(size, seed=1))
    fake_driver.finish_all()
    assert key == expected


def test_digest_is_xxh3_of_the_leaves_digests():
    for size in [
        KIB + 1,
        LEAF - 1,
        LEAF,
        LEAF + 1,
        2 * LEAF - 1,
        2 * LEAF,
        9 * LEAF,
        70 * LEAF + 5,
    ]:
        host = random_array(size + 1)
        leaves = np.split(host[1:], range(LEAF, size - LEAF + 1, LEAF))
        digests = b"".join(xxhash.xxh3_128_digest(leaf)[::-1] for leaf in leaves)
        found = _core.device_digest(cupy.asarray(host)[1:], DEFAULT_SECRET)
        assert found == xxhash.xxh3_128_intdigest(digests), size


def test_digest_depends_on_the_secret():
    x = on_device(random_array(LEAF))
    assert (
        len({_core.device_digest(x, random_array(192, seed=seed).tobytes()) for seed in (0, 1)})
        == 2
    )

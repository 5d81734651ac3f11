"""A hit has the library, dtype, shape, device and bytes that went in."""

import cupy
import fake_driver
import ml_dtypes
import numpy as np
import pytest
from samples import KIB, assert_holds, get, on_device, put, random_array

import servecore as sc

VIEWS = {
    "transposed": lambda x: x.T,
    "stepped": lambda x: x[::2, 1::3],
    "reversed": lambda x: x[::-1],
    "offset": lambda x: x[3:],
    "column": lambda x: x[:, 5],
    "new axis": lambda x: x[:, None],
}


def test_every_dtype_comes_back(each_cache):
    dtypes = [bool, "i1", "u2", "i4", "u8", "f2", "f4", "f8", "c8", "c16", ml_dtypes.bfloat16]
    for number, dtype in enumerate(dtypes):
        assert put(each_cache, number, cupy.asarray(random_array((3, 70), dtype)))
        assert_holds(get(each_cache, number), random_array((3, 70), dtype))


def test_every_shape_comes_back(each_cache):
    for shape in [(), (0,), (3, 0, 2), (1,), (511,), (513,), (1025,), (2, 3, 4, 5), (700_001,)]:
        assert put(each_cache, shape, cupy.asarray(random_array(shape)))
        assert_holds(get(each_cache, shape), random_array(shape))


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_strided_tensor_is_stored_and_keyed_in_logical_order(each_cache, view):
    host = random_array((41, 53), np.float32)
    assert put(each_cache, view(cupy.asarray(host)), view(cupy.asarray(host)))
    assert_holds(get(each_cache, cupy.asarray(view(host))), view(host))


def test_tree_mixes_the_host_and_two_devices(each_cache, assert_same):
    a, b, c = (random_array(size, seed=size) for size in (3000, 7, 5001))
    tree = {"near": [on_device(a), "text", on_device(b)], "host": c, "far": (on_device(c, 1), 2.5)}
    assert put(each_cache, tree, tree)
    found = get(each_cache, tree)
    assert_holds(found["near"].pop(), b)
    assert_holds(found["near"].pop(0), a)
    assert_holds(found["far"][0], c, device=1)
    assert_same([found["near"], found["host"], found["far"][1:]], [["text"], c, (2.5,)])


@pytest.mark.parametrize("devices", [1, 2])
def test_many_tensors_in_one_response_come_back(each_cache, devices):
    hosts = [
        random_array(size, seed=size)
        for size in (1, 0, 17, 600_001, 512, 33, 4099, 2, 90, 8, 5, 64)
    ]
    assert put(each_cache, "many", [on_device(host, n % devices) for n, host in enumerate(hosts)])
    for n, (found, host) in enumerate(zip(get(each_cache, "many"), hosts, strict=True)):
        assert_holds(found, host, n % devices)


@pytest.mark.parametrize("count", [1, 6])
def test_only_copies_between_devices_are_peer_copies(arena, count):
    hosts = [random_array(2 * KIB, seed=seed) for seed in range(count)]
    for device in 0, 1:
        with fake_driver.counting() as calls:
            assert put(arena, device, [on_device(host, device) for host in hosts])
            for found, host in zip(get(arena, device), hosts, strict=True):
                assert_holds(found, host, device)
        assert calls["cuMemcpyPeerAsync"] == 2 * count * device


def test_rebuild_hook_can_read_its_device_tensor(each_cache):
    class Box:
        def __init__(self, tensor):
            self.tensor, self.seen = tensor, tensor.get()

    sc.register_node(Box, lambda box: box.tensor, Box)
    put(each_cache, 0, Box(on_device(random_array(KIB))))
    assert get(each_cache, 0).seen.tobytes() == random_array(KIB).tobytes()


@pytest.mark.parametrize("copy", [True, False])
def test_caller_owns_its_hit(each_cache, copy):
    put(each_cache, 0, cupy.asarray(random_array(KIB)))
    get(each_cache, 0, copy=copy).set(random_array(KIB, seed=1))
    fake_driver.finish_all()
    assert_holds(get(each_cache, 0), random_array(KIB))


def test_borrowed_host_array_outlives_the_cache_that_held_its_device_sibling(each_cache):
    put(each_cache, 0, (random_array(KIB), cupy.asarray(random_array(KIB, seed=1))))
    borrowed, copied = get(each_cache, 0, copy=False)
    each_cache.close()
    assert borrowed.tobytes() == random_array(KIB).tobytes()
    assert_holds(copied, random_array(KIB, seed=1))


def test_second_put_keeps_the_first_response(each_cache):
    assert all(put(each_cache, 0, cupy.asarray(random_array(KIB, seed=seed))) for seed in (0, 1))
    assert_holds(get(each_cache, 0), random_array(KIB))


def test_each_byte_is_copied_once_each_way_and_never_through_pageable_memory(each_cache, device):
    x = on_device(random_array(64 * KIB))
    with fake_driver.counting() as calls:
        put(each_cache, 0, x)
        get(each_cache, 0)
    moved = [calls[f"bytes {way}"] for way in ("to host", "from host", "within devices")]
    assert moved == ([0, 0, 2 * x.nbytes] if device else [x.nbytes, x.nbytes, 0])
    assert calls["pageable copies"] == 0


@pytest.mark.parametrize(
    "obstacle",
    [lambda: fake_driver.failing("cuMemHostRegister"), fake_driver.aliasing_registered_memory],
    ids=["not locked", "at another address"],
)
def test_shared_cache_works_where_kernels_cannot_reach_its_memory(shared_cache, obstacle):
    hosts = [random_array(2 * KIB, seed=seed) for seed in range(6)]
    with obstacle():
        assert put(shared_cache, 0, [cupy.asarray(host) for host in hosts])
        for found, host in zip(get(shared_cache, 0), hosts, strict=True):
            assert_holds(found, host)


def test_host_tensors_never_call_the_driver():
    with fake_driver.counting() as calls, sc.Cache("1MiB") as cache:
        put(cache, random_array(4 * KIB), random_array(4 * KIB))
        assert get(cache, random_array(4 * KIB)) is not None
        cache.stats()
    assert +calls == {}

"""CUDA tensors as requests and responses."""

import numpy as np
import pytest

import servecore as sc


def stored_and_found(cache, response, **options):
    key = cache.key(len(cache), model="m")
    assert cache.put(key, response)
    return cache.get(key, **options)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "uint8", "bool"])
def test_a_hit_has_the_library_dtype_device_and_bytes(
    cache, library, random_array, assert_same, dtype
):
    for shape in [(), (0, 3), (7,), (513, 1021)]:
        expected = random_array(*shape, dtype=dtype)
        tensor = library.upload(expected)
        found = stored_and_found(cache, tensor)
        assert type(found) is type(tensor)
        assert (found.dtype, found.device) == (tensor.dtype, tensor.device)
        assert_same(library.download(found), expected)


@pytest.mark.parametrize("view", [lambda x: x.T, lambda x: x[1::2, 3:], lambda x: x[:5, 1]])
def test_a_strided_tensor_is_its_contiguous_copy(cache, library, random_array, assert_same, view):
    host = random_array(90, 70)
    strided, dense = view(library.upload(host)), library.upload(view(host).copy())
    assert cache.key(strided, model="m") == cache.key(dense, model="m")
    assert_same(library.download(stored_and_found(cache, strided)), view(host))


def test_a_tree_may_mix_host_and_device(cache, library, random_array, assert_same):
    a, b, c = random_array(3000), random_array(5), random_array(40, 40)
    found = stored_and_found(cache, {"a": library.upload(a), "rest": [b, "t", library.upload(c)]})
    assert_same(found["rest"][:2], [b, "t"])
    assert_same([library.download(x) for x in (found["a"], found["rest"][2])], [a, c])


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("size", [1, 1024, 1025, 100_001])
def test_a_key_covers_the_bytes_and_the_device(library, random_array, size, exact):
    host = random_array(size, dtype="uint8")
    with sc.Cache("8MiB", exact=exact) as cache:
        assert cache.put(cache.key(library.upload(host), model="m"), "answer")
        assert cache.get(cache.key(library.upload(host), model="m")) == "answer"
        assert cache.get(cache.key(host, model="m")) is None
        for index in (0, size // 2, -1):
            other = host.copy()
            other[index] += 1
            assert cache.get(cache.key(library.upload(other), model="m")) is None


@pytest.mark.parametrize("copy", [True, False])
def test_writing_to_a_hit_leaves_the_entry(cache, stream_library, random_array, assert_same, copy):
    host = random_array(5000)
    key = cache.key("request", model="m")
    assert cache.put(key, stream_library.upload(host))
    cache.get(key, copy=copy)[:] = -1
    assert_same(stream_library.download(cache.get(key)), host)


def test_memoize_runs_once_for_equal_tensors(cache, library, random_array, assert_same):
    host, double = random_array(300, 300), cache.memoize(lambda x: x + x)
    for _ in range(3):
        assert_same(library.download(double(library.upload(host))), host + host)
    assert (double.cache_info().misses, double.cache_info().hits) == (1, 2)


def test_the_least_recently_used_go_and_the_rest_stay_whole(
    cache, pytorch, random_array, assert_same
):
    hosts = [random_array(1 << 20) for _ in range(12)]
    keys = [cache.key(index, model="m") for index in range(12)]
    for key, host in zip(keys, hosts, strict=True):
        assert cache.put(key, pytorch.upload(host))
    held = len(cache)
    assert 6 <= held <= 8
    assert [cache.get(key) for key in keys[:-held]] == [None] * (12 - held)
    assert_same([pytorch.download(cache.get(key)) for key in keys[-held:]], hosts[-held:])


def test_a_tensor_larger_than_the_cache_is_refused(cache, pytorch):
    too_large = pytorch.upload(np.zeros(33 << 20, np.uint8))
    assert cache.put(cache.key("request", model="m"), too_large) is False
    assert cache.stats().used_bytes == 0


def test_the_same_tensor_on_the_cpu_is_another_request(pytorch, random_array, share_an_entry):
    for tensor in map(pytorch.upload, (random_array(4), random_array(4000))):
        assert share_an_entry(tensor, tensor.clone())
        assert not share_an_entry(tensor, tensor.cpu())


@pytest.mark.parametrize("shape", [(), (5000,)], ids=str)
def test_hits_of_one_shape_each_have_their_own_memory(
    cache, library, random_array, assert_same, shape
):
    hosts = [random_array(*shape) for _ in range(4)]
    keys = [cache.key(number, model="m") for number in range(len(hosts))]
    for key, host in zip(keys, hosts, strict=True):
        cache.put(key, library.upload(host))
    found = [cache.get(key) for key in keys]
    assert_same([library.download(each) for each in found], hosts)

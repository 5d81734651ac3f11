"""JAX arrays on the CPU."""

import types

import numpy as np
import pytest

from servecore.values import gpu

jax = pytest.importorskip("jax")
jnp = pytest.importorskip("jax.numpy")


@pytest.mark.parametrize("copy", [True, False])
@pytest.mark.parametrize("shape", [(), (0, 2), (3, 400)], ids=str)
@pytest.mark.parametrize("dtype", ["bool", "int32", "float32", "bfloat16", "complex64"])
def test_array_comes_back_as_a_jax_array(round_trip, assert_same, dtype, shape, copy):
    values = np.random.default_rng(0).integers(0, 9, shape)
    array = jnp.asarray(values.astype(jnp.dtype(dtype)))
    assert_same(round_trip(array, copy=copy), array)


def test_weakly_typed_array_promotes_as_before(round_trip):
    half = jnp.ones(2, jnp.float16)
    assert (round_trip(jnp.asarray(2.0)) * half).dtype == jnp.float16


def test_jax_arrays_match_each_other_and_not_numpy(share_an_entry):
    values = np.arange(4, dtype=np.float32)
    assert share_an_entry(jnp.asarray(values), jnp.asarray(values.copy()))
    assert not share_an_entry(jnp.asarray(values), values)


def test_array_does_not_alias_the_cache(small_cache, put_all):
    [key] = put_all(small_cache, [0], jnp.asarray(np.ones(4096, np.float32)))
    found = small_cache.get(key, copy=False)
    put_all(small_cache, range(1, 100), np.zeros(4096, np.float32))
    assert np.asarray(found).sum() == 4096


@pytest.mark.parametrize("value", [2.0, np.float32([1, 2])], ids=["weak", "strong"])
def test_hit_inside_jit_is_not_a_tracer(cache, put_all, assert_same, value):
    [key], found = put_all(cache, [0], jnp.asarray(value)), []
    jax.jit(lambda: found.append(cache.get(key)))()
    assert_same(found[0], jnp.asarray(value))


@pytest.mark.parametrize("flags", ["", ":weak", ":placed"])
def test_device_array_made_inside_jit_is_not_a_tracer(monkeypatch, flags):
    cpu, made = jax.devices("cpu")[0], []
    monkeypatch.setattr(jax, "local_devices", lambda backend: [cpu])
    kind = gpu.parse(f"jax:{cpu.local_hardware_id}:float32{flags}".encode())
    jax.jit(lambda: made.append(kind.empty((2,))))()
    assert not isinstance(made[0], jax.core.Tracer)
    assert (made[0].weak_type, made[0].committed) == (flags == ":weak", flags == ":placed")


@pytest.mark.parametrize("shape", [(), (3, 400)], ids=str)
def test_device_array_is_new_and_neither_filled_nor_awaited(monkeypatch, shape):
    cpu = jax.devices("cpu")[0]
    monkeypatch.setattr(jax, "local_devices", lambda backend: [cpu])
    monkeypatch.setattr(type(jnp.ones(1)), "block_until_ready", None)
    monkeypatch.setattr(jnp, "zeros", None)
    kind = gpu.parse(f"jax:{cpu.local_hardware_id}:float32".encode())
    first, second = kind.empty(shape), kind.empty(shape)
    assert (first.shape, first.dtype) == (shape, np.float32)
    assert first.unsafe_buffer_pointer() != second.unsafe_buffer_pointer()


@pytest.fixture
def offloaded():
    sharding = jax.sharding.SingleDeviceSharding(jax.devices()[0], memory_kind="pinned_host")
    return jax.device_put(np.ones(2, np.float32), sharding)


def test_array_in_another_kind_of_memory_is_refused(cache, offloaded):
    with pytest.raises(TypeError, match="memory kind pinned_host"):
        cache.key(offloaded, model="m")


def test_array_offloaded_from_a_gpu_is_not_a_device_tensor(monkeypatch, offloaded):
    resident, memory = jnp.ones(2), jax.devices()[0].default_memory()
    device = types.SimpleNamespace(platform="gpu", default_memory=lambda: memory)
    monkeypatch.setattr(type(offloaded), "devices", lambda array: [device])
    assert (gpu.is_device_tensor(resident), gpu.is_device_tensor(offloaded)) == (True, False)

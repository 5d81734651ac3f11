"""JAX arrays on the CPU."""

import numpy as np
import pytest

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

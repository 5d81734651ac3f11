"""JAX arrays on the CPU."""

import sys
from typing import Any

import numpy as np

from servecore.extras import imported
from servecore.values.codec import Children, Codec, UnsupportedValue, expect


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(imported("jax"), "Array", ()))


def in_default_memory(array: Any) -> bool:
    """Whether a JAX array on one device is in that device's own memory, and not offloaded."""
    (device,) = array.devices()
    return array.sharding.memory_kind in (None, device.default_memory().kind)


def name_for(value: object) -> bytes | None:
    return b"jax.Array" if is_jax_array(value) else None


def split_jax(array: Any) -> Children:
    """Return a JAX array's NumPy form, its weak type, and its device unless that is the default."""
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer):
        raise UnsupportedValue("it is being traced by JAX. Memoize outside jit, grad and vmap.")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise UnsupportedValue(
            f"JAX arrays of {array.dtype} are not supported. For a PRNG key, use both "
            "jax.random.key_data(key) and str(jax.random.key_impl(key))."
        )
    device, *others = array.devices()
    if not others and not in_default_memory(array):
        raise UnsupportedValue(
            f"JAX arrays of memory kind {array.sharding.memory_kind} are not supported. "
            "Move it to the device's own memory with jax.device_put."
        )
    if others or device.platform != "cpu":
        raise UnsupportedValue(
            "only JAX arrays on one CPU or GPU can be cached. Move it to one with jax.device_put."
        )
    placed = array.committed or device != jax.devices()[0]
    return np.asarray(array), array.weak_type, device.id if placed else None


def with_weak_type(array: Any) -> Any:
    convert = sys.modules["jax"].lax.convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def rebuild_jax(children: Children) -> Any:
    host, weak, device_id = expect(children, np.ndarray, bool, object)
    jax = sys.modules["jax"]
    devices = {None: None} | {device.id: device for device in jax.local_devices(backend="cpu")}
    with jax.ensure_compile_time_eval():  # inside jit, these would give tracers
        array = jax.device_put(host, devices[device_id])
        if weak:
            array = with_weak_type(array)
    if (array.dtype, array.weak_type) != (host.dtype, weak):
        raise ValueError(f"JAX is no longer set up to make arrays of {host.dtype}")
    return array


CODECS = {b"jax.Array": Codec(split_jax, rebuild_jax)}

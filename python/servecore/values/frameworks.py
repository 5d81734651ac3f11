"""Codecs for the array types that the extension does not read itself.

This module never imports PyTorch or JAX. It uses them only if the program has imported them.
"""

import sys
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.extras import imported
from servecore.values.codec import Children, Codec, UnsupportedValue


def find_torch() -> ModuleType | None:
    torch: ModuleType | None = imported("torch")
    return torch


def is_jax_array(value: object) -> bool:
    return isinstance(value, getattr(imported("jax"), "Array", ()))


def in_default_memory(array: Any) -> bool:
    """Whether a JAX array on one device is in that device's own memory, and not offloaded."""
    (device,) = array.devices()
    return array.sharding.memory_kind in (None, device.default_memory().kind)


def name_for(value: object) -> bytes | None:
    """Return the key in `CODECS` of the codec for this value, if there is one."""
    cls = type(value)
    if cls is np.ndarray:
        return b"numpy.ndarray"
    if cls is np.str_:
        return b"numpy.str_"
    if cls is np.bytes_:
        return b"numpy.bytes_"
    if (torch := find_torch()) and cls is torch.nn.Parameter:
        return b"torch.nn.Parameter"
    return b"jax.Array" if is_jax_array(value) else None


def describe_elements(dtype: np.dtype[Any]) -> Children:
    """Describe an object dtype or a StringDType as a tree."""
    if dtype.metadata is not None:
        raise UnsupportedValue("its dtype has metadata, which would be lost.")
    if dtype.kind == "O":
        return ()
    string_dtype: Any = dtype
    return (string_dtype.coerce, *([string_dtype.na_object] if hasattr(dtype, "na_object") else []))


def array_of_objects(elements: list[Any], described: Children) -> NDArray[Any]:
    """Return a flat array of the dtype that `describe_elements` described."""
    if not described:
        return np.fromiter(elements, dtype=object, count=len(elements))
    options = dict(zip(("coerce", "na_object"), described, strict=False))
    return np.array(elements, dtype=np.dtypes.StringDType(**options))


def _split_objects(array: NDArray[Any]) -> Children:
    elements = array.ravel().tolist()
    if array.dtype.kind == "O":
        for index, element in enumerate(elements):
            if not isinstance(element, str | bytes):
                position = ", ".join(map(str, np.unravel_index(index, array.shape)))
                raise UnsupportedValue(
                    f"an object array may hold only str and bytes, and [{position}] is "
                    f"{type(element).__name__}. Use a list."
                )
    return elements, array.shape, describe_elements(array.dtype)


def _rebuild_objects(children: Children) -> NDArray[Any]:
    elements, shape, described = children
    return array_of_objects(elements, described).reshape(shape)


def _rebuild_parameter(children: Children) -> Any:
    return sys.modules["torch"].nn.Parameter(children[0], requires_grad=False)


def split_jax(array: Any) -> Children:
    """Return a JAX array's NumPy form, its weak type, and its device unless that is the default."""
    jax = sys.modules["jax"]
    if isinstance(array, jax.core.Tracer):
        raise UnsupportedValue("it is being traced by JAX. Memoize outside jit, grad and vmap.")
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.extended):
        raise UnsupportedValue(
            f"JAX arrays of {array.dtype} are not supported. Use jax.random.key_data."
        )
    device, *others = array.devices()
    if not others and not in_default_memory(array):
        raise UnsupportedValue(
            f"JAX arrays of memory kind {array.sharding.memory_kind} are not supported. "
            "Use numpy.asarray, or jax.device_put to the device's own memory."
        )
    if others or device.platform != "cpu":
        raise UnsupportedValue(
            "only JAX arrays on one CPU or GPU can be cached. Use numpy.asarray."
        )
    placed = array.committed or device != jax.devices()[0]
    return np.asarray(array), array.weak_type, device.id if placed else None


def with_weak_type(array: Any) -> Any:
    convert = sys.modules["jax"].lax.convert_element_type_p
    return convert.bind(array, new_dtype=array.dtype, weak_type=True, sharding=None)


def rebuild_jax(children: Children) -> Any:
    host, weak, device_id = children
    jax = sys.modules["jax"]
    devices = {None: None} | {device.id: device for device in jax.local_devices(backend="cpu")}
    with jax.ensure_compile_time_eval():  # inside jit, these would give tracers
        array = jax.device_put(host, devices[device_id])
        if weak:
            array = with_weak_type(array)
    if (array.dtype, array.weak_type) != (host.dtype, weak):
        raise ValueError(f"JAX is no longer set up to make arrays of {host.dtype}")
    return array


CODECS = {
    b"numpy.ndarray": Codec(_split_objects, _rebuild_objects),
    b"numpy.str_": Codec(lambda text: (str.__str__(text),), lambda parts: np.str_(parts[0] + "")),
    b"numpy.bytes_": Codec(
        lambda data: (bytes.__bytes__(data),), lambda parts: np.bytes_(parts[0] + b"")
    ),
    b"torch.nn.Parameter": Codec(lambda parameter: (parameter.detach(),), _rebuild_parameter),
    b"jax.Array": Codec(split_jax, rebuild_jax),
}

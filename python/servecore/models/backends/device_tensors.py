"""Operations on the CUDA tensors of PyTorch, CuPy and JAX. All use the current stream."""

import sys
from typing import Any

import numpy as np

from servecore.models.backends.base import Tensors
from servecore.values import gpu
from servecore.values.types.jax import is_jax_array
from servecore.values.types.torch import find_torch


def on_device(value: object) -> bool:
    return type(value) is not np.ndarray and gpu.is_device_tensor(value)


def host_copies(tensors: Tensors) -> Tensors:
    """Return `tensors` with each device tensor replaced by a NumPy copy."""
    return {name: gpu.to_host(x) if on_device(x) else x for name, x in tensors.items()}


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(find_torch(), "Tensor", ()))


def plain(value: Any) -> Any:
    """Unwrap a `torch.nn.Parameter` to an ordinary tensor. Return any other value unchanged."""
    if type(value) is not np.ndarray and is_torch(value):
        return value.detach() if type(value) is sys.modules["torch"].nn.Parameter else value
    return value


def is_dense(tensor: Any) -> bool:
    if not is_torch(tensor):
        return True
    return tensor.layout == sys.modules["torch"].strided and not tensor.is_nested


def exportable(tensor: Any) -> Any:
    """Return a device tensor, or a copy of it, that any DLPack consumer can accept."""
    if is_torch(tensor):
        return tensor.detach()
    # CuPy allows negative strides, which make PyTorch abort the process.
    if is_jax_array(tensor) or (tensor.flags.c_contiguous and min(tensor.strides, default=0) >= 0):
        return tensor
    return own_copy(tensor)


def own_copy(tensor: Any) -> Any:
    """Return a copy that nothing else can write to. A JAX array is immutable, so is not copied."""
    if is_jax_array(tensor):
        return tensor
    with gpu.device_context(tensor):
        return tensor.detach().clone() if is_torch(tensor) else tensor.copy()


def private_copy(value: Any) -> Any:
    """`own_copy` for a tensor on any device. Return any other value unchanged."""
    if isinstance(value, np.ndarray):
        return value.copy(order="K")
    if on_device(value := plain(value)):
        return own_copy(value)
    return value.detach().clone() if is_torch(value) else value


def to_dlpack(tensor: Any, stream: int | None, **options: Any) -> Any:
    tensor = exportable(tensor)
    if stream is None:  # The consumer names no stream, so it may read on any.
        gpu.wait_for([tensor])
    with gpu.device_context(tensor):
        return tensor.__dlpack__(stream=stream, **options)

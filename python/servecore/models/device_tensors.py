"""What serving does to a CUDA tensor of PyTorch, CuPy or JAX, on the current stream."""

import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from servecore.models.backends.base import Tensors
from servecore.values import gpu
from servecore.values.frameworks import is_jax_array


def on_device(value: object) -> bool:
    return type(value) is not np.ndarray and gpu.is_device_tensor(value)


def host_copies(tensors: Tensors) -> Tensors:
    return {name: gpu.to_host(x) if on_device(x) else x for name, x in tensors.items()}


def is_torch(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def own_copy(tensor: Any) -> Any:
    """Return a tensor that nothing else can write to."""
    if is_jax_array(tensor):
        return tensor
    with gpu.its_device(tensor):
        return tensor.detach().clone() if is_torch(tensor) else tensor.copy()


def to_dlpack(tensor: Any, stream: int | None, **options: Any) -> Any:
    if stream is None:  # the consumer may read it on any stream
        wait_for([tensor])
    with gpu.its_device(tensor):
        return (tensor.detach() if is_torch(tensor) else tensor).__dlpack__(
            stream=stream, **options
        )


def wait_for(values: Iterable[Any]) -> None:
    """Return once the device tensors among `values` are finished."""
    for tensor in filter(on_device, values):
        if is_jax_array(tensor):
            tensor.block_until_ready()
        elif is_torch(tensor):
            sys.modules["torch"].cuda.current_stream(tensor.device).synchronize()
        else:
            with gpu.its_device(tensor):
                sys.modules["cupy"].cuda.get_current_stream().synchronize()

"""CUDA tensors of PyTorch, CuPy and JAX. A library is used only if the program has imported it.

The extension gets a tensor's address and stream through DLPack, and does the copying. This module
names a tensor's type, makes the tensor contiguous, and allocates new tensors of that type with the
library's own allocator.
"""

import contextlib
import dataclasses
import functools
import re
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.extras import imported, require
from servecore.values.types.jax import in_default_memory, is_jax_array, with_weak_type
from servecore.values.types.torch import find_torch

_NAME = re.compile(r"(torch|cupy|jax):(\d{1,4}):([a-z0-9_]{1,32})(:weak)?(:placed)?")
_DTYPE = re.compile(r"bool|u?int(8|16|32|64)|b?float(16|32|64)|complex(32|64|128)|float8_\w+")
_LEGACY_STREAM = 1  # DLPack does not allow 0


@dataclasses.dataclass(frozen=True, slots=True)
class DeviceType:
    """Everything that is needed to recreate a device tensor, except its shape and contents."""

    library: str
    device: int
    dtype: Any
    weak: bool  # JAX only: the array has a weak type
    placed: bool  # JAX only: the array is committed to its device

    @property
    def item_size(self) -> int:
        return int(self.dtype.itemsize)

    def empty(self, shape: tuple[int, ...]) -> Any:
        module = sys.modules[self.library]
        if self.library == "torch":
            return module.empty(shape, dtype=self.dtype, device=f"cuda:{self.device}")
        if self.library == "cupy":
            with module.cuda.Device(self.device):
                return module.empty(shape, self.dtype)
        # JAX arrays are immutable, but the extension may fill this one, since nobody has seen it.
        # Nothing waits here: `export` orders the extension's stream after the allocation.
        (device,) = [
            d for d in module.local_devices(backend="gpu") if d.local_hardware_id == self.device
        ]
        with module.ensure_compile_time_eval(), module.default_device(device):  # never a tracer
            dtype = module.dtypes.canonicalize_dtype(self.dtype)
            if hasattr(module.lax, "empty"):
                array = module.lax.empty(shape, dtype)
            else:  # an older JAX, which may share its zeros
                array = module.numpy.copy(module.numpy.zeros(shape, dtype))
            array = with_weak_type(array) if self.weak else array
            return module.device_put(array, device) if self.placed else array


def _library_of(value: Any) -> str | None:
    if (torch := find_torch()) and type(value) is torch.Tensor:
        return "torch" if value.is_cuda else None
    if type(value) is getattr(imported("cupy"), "ndarray", None):
        return "cupy"
    if is_jax_array(value) and not isinstance(value, sys.modules["jax"].core.Tracer):
        on_one_gpu = [device.platform for device in value.devices()] == ["gpu"]
        return "jax" if on_one_gpu and in_default_memory(value) else None
    return None


def is_device_tensor(value: object) -> bool:
    return _library_of(value) is not None


def dtype_name(tensor: Any) -> str:
    """Return NumPy's name for a tensor's dtype."""
    return str(tensor.dtype).removeprefix("torch.")


def to_host(tensor: Any) -> NDArray[Any]:
    if (library := _library_of(tensor)) != "torch":
        return np.asarray(tensor.get() if library == "cupy" else tensor)
    name, torch = dtype_name(tensor), sys.modules["torch"]
    if name == "bfloat16" or name.startswith("float8"):
        bits = tensor.detach().view(torch.int16 if name == "bfloat16" else torch.uint8)
        dtype = getattr(require("ml_dtypes", extra="models"), name)
        return np.asarray(bits.numpy(force=True).view(dtype))
    return np.asarray(tensor.numpy(force=True))


def device_context(tensor: Any) -> Any:
    """Return a context manager that makes the tensor's GPU the current device."""
    library = _library_of(tensor)
    if library == "torch":
        return sys.modules["torch"].cuda.device(tensor.device)
    if library == "cupy":
        return sys.modules["cupy"].cuda.Device(tensor.device.id)
    return contextlib.nullcontext()


def wait_for(values: Iterable[Any]) -> None:
    """Block until the current streams have written the device tensors among `values`."""
    for value in values:
        if type(value) is np.ndarray:
            continue
        if (torch := find_torch()) and isinstance(value, torch.Tensor):  # a Parameter too
            if value.is_cuda:
                torch.cuda.current_stream(value.device).synchronize()
        elif (library := _library_of(value)) == "cupy":
            wait_for_cupy(value.device.id)
        elif library == "jax":
            value.block_until_ready()


def wait_for_cupy(device: int) -> None:
    if cupy := imported("cupy"):
        with cupy.cuda.Device(device):
            cupy.cuda.get_current_stream().synchronize()


def describe(value: Any) -> tuple[bytes, Any] | str | None:
    """Return a device tensor's type name and its contiguous form.

    Returns None if the value is not a device tensor, and a str with the reason if it is one that
    cannot be cached.
    """
    if (library := _library_of(value)) is None:
        return None
    if not _DTYPE.fullmatch(dtype := dtype_name(value)):
        return f"device tensors of {dtype} are not supported."
    module, flags = sys.modules[library], ""
    if library == "torch":
        if value.layout != module.strided or value.is_nested:
            return "only dense tensors can be cached."
        device = value.get_device()
        dense = value.detach().resolve_conj().resolve_neg().contiguous()
    elif library == "cupy":
        device, dense = value.device.id, value
        if not value.flags.c_contiguous:
            with module.cuda.Device(device):
                dense = module.ascontiguousarray(value)
    else:
        (placed_on,) = value.devices()
        device, dense = placed_on.local_hardware_id, value
        flags = ":weak" * value.weak_type + ":placed" * value.committed
    return f"{library}:{device}:{dtype}{flags}".encode(), dense


def export(tensor: Any) -> tuple[object, int | None]:
    """Return a tensor's DLPack capsule, and its library's current stream if it has one.

    The extension calls this for tensor types that lack DLPack's C exchange API.
    """
    library = _library_of(tensor)
    if library == "torch":
        torch = sys.modules["torch"]
        stream = torch.cuda.current_stream(tensor.device).cuda_stream
        return torch.utils.dlpack.to_dlpack(tensor), stream
    if library == "cupy":
        cuda = sys.modules["cupy"].cuda
        with cuda.Device(tensor.device.id):
            stream = cuda.get_current_stream().ptr
            return tensor.__dlpack__(stream=stream or _LEGACY_STREAM), stream
    return tensor.__dlpack__(stream=_LEGACY_STREAM), None


@functools.lru_cache(maxsize=256)
def parse(name: bytes) -> DeviceType:
    """Return the type for an untrusted name. Imports nothing."""
    match = _NAME.fullmatch(name.decode())
    if not match or not _DTYPE.fullmatch(match[3]):
        raise ValueError(f"unknown type of device tensor {name[:64]!r}")
    library, device, dtype, weak, placed = match.groups()
    found = getattr(sys.modules[library], dtype) if library == "torch" else np.dtype(dtype)
    return DeviceType(library, int(device), found, bool(weak), bool(placed))

"""Between NumPy and PyTorch, bfloat16 included."""

import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.models.datatypes import numpy_dtype


def import_torch() -> Any:
    # No extra installs PyTorch, because the right build depends on the machine.
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError as error:
        message = "this needs PyTorch. Install it with: pip install torch"
        raise ModuleNotFoundError(message, name=error.name) from error


def to_torch(torch: Any, array: NDArray[Any]) -> Any:
    """Return a tensor with memory of its own."""
    array = np.array(array, order="C")
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_torch(torch: Any, tensor: Any) -> NDArray[Any]:
    """Return an array with memory of its own, from a tensor on any device."""
    if tensor.dtype == torch.bfloat16:
        bits = tensor.detach().resolve_neg().view(torch.int16).numpy(force=True)
        return np.array(bits.view(numpy_dtype("TYPE_BF16")), order="C")
    return np.array(tensor.numpy(force=True), order="C")

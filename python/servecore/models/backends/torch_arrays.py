"""Converts between NumPy arrays and PyTorch tensors, including bfloat16."""

import importlib
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.models.config.datatypes import numpy_dtype


def import_torch() -> Any:
    # No extra installs PyTorch, because the right build depends on the machine.
    try:
        return importlib.import_module("torch")
    except ModuleNotFoundError as error:
        message = "this needs PyTorch. Install it with: pip install torch"
        raise ModuleNotFoundError(message, name=error.name) from error


def to_torch(torch: Any, array: NDArray[Any]) -> Any:
    """Copy an array into a new CPU tensor."""
    array = np.array(array, order="C")
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def from_torch(tensor: Any) -> NDArray[Any]:
    """Copy a tensor on any device into a new array."""
    return np.array(view_of(tensor), order="C")


def view_of(tensor: Any) -> NDArray[Any]:
    """Return an array that shares the tensor's memory where it can."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        bits = tensor.detach().resolve_neg().view(torch.int16).numpy(force=True)
        return np.asarray(bits.view(numpy_dtype("TYPE_BF16")))
    return np.asarray(tensor.numpy(force=True))

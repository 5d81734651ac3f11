"""The tensors, requests, responses and errors of `triton_python_backend_utils`."""

import enum
import json
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.models.backends.device_tensors import on_device, plain, to_dlpack
from servecore.models.backends.python.dlpack import has_negative_strides
from servecore.models.backends.torch_arrays import from_torch, import_torch, to_torch
from servecore.models.config.datatypes import DATA_TYPES, data_type_in
from servecore.values import gpu
from servecore.values.types.torch import find_torch

_DLPACK_CPU = (1, 0)


class Unsupported(AttributeError):
    """A part of Triton's API that servecore lacks. `hasattr` reports it as absent."""


def unsupported(owner: str, name: str) -> Unsupported:
    return Unsupported(f"{owner}.{name} is not supported by servecore's python backend")


class _PartialApi:
    """A base for Triton's classes, which reports any missing attribute as unsupported."""

    def __getattr__(self, name: str) -> Any:
        raise unsupported(type(self).__name__, name)


class TritonModelException(Exception):
    """Raised by models to report an error, and by this API when it is misused."""


class ErrorCode(enum.IntEnum):
    UNKNOWN = 0
    INTERNAL = 1
    NOT_FOUND = 2
    INVALID_ARG = 3
    UNAVAILABLE = 4
    UNSUPPORTED = 5
    ALREADY_EXISTS = 6
    CANCELLED = 7


class TritonError(_PartialApi):
    UNKNOWN = ErrorCode.UNKNOWN
    INTERNAL = ErrorCode.INTERNAL
    NOT_FOUND = ErrorCode.NOT_FOUND
    INVALID_ARG = ErrorCode.INVALID_ARG
    UNAVAILABLE = ErrorCode.UNAVAILABLE
    UNSUPPORTED = ErrorCode.UNSUPPORTED
    ALREADY_EXISTS = ErrorCode.ALREADY_EXISTS
    CANCELLED = ErrorCode.CANCELLED

    def __init__(self, message: str, code: int = ErrorCode.INTERNAL) -> None:
        self._message = str(message)
        self._code = ErrorCode(code)

    def message(self) -> str:
        return self._message

    def code(self) -> ErrorCode:
        return self._code


class Tensor(_PartialApi):
    """A named NumPy array or device tensor.

    As in Triton, a device tensor is complete once this is made, so any stream may read it.
    """

    def __init__(self, name: str, array: Any) -> None:
        if not isinstance(name, str) or not name:
            raise TritonModelException(f"a tensor's name must be a non-empty str, not {name!r}")
        array = plain(array)
        self._is_cpu = isinstance(array, np.ndarray | np.generic)
        if not self._is_cpu and not on_device(array):
            raise TritonModelException(
                f"tensor {name!r} needs a NumPy array, not a {type(array).__name__}"
            )
        data_type = data_type_in(array)
        if data_type is None:
            raise TritonModelException(f"tensor {name!r} has the unsupported dtype {array.dtype}")
        gpu.wait_for([array])
        self._name = name
        self._array: Any = np.asarray(array) if self._is_cpu else array
        self._data_type = data_type

    def name(self) -> str:
        return self._name

    def as_numpy(self) -> NDArray[Any]:
        if not self._is_cpu:
            raise TritonModelException(f"tensor {self._name!r} is on a GPU. Read it through DLPack")
        array: NDArray[Any] = self._array
        return array

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def triton_dtype(self) -> int:
        return DATA_TYPES.index(self._data_type) + 1

    def is_cpu(self) -> bool:
        return self._is_cpu

    def to_dlpack(self) -> Any:
        return self.__dlpack__()

    def __dlpack__(self, stream: Any = None, **options: Any) -> Any:
        if not self._is_cpu:
            return to_dlpack(self._array, stream, **options)
        if self._data_type == "TYPE_STRING":
            raise TritonModelException(f"tensor {self._name!r} holds strings, and DLPack cannot")
        if self._data_type == "TYPE_BF16":  # NumPy cannot export it
            return to_torch(import_torch(), self._array).__dlpack__(**options)
        # Copy if need be, since consumers may reject read-only memory or negative strides.
        return np.require(self._array, requirements=["C", "W"]).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU if self._is_cpu else self._array.__dlpack_device__()

    @staticmethod
    def from_dlpack(name: str, source: Any) -> "Tensor":
        """Make a tensor from a DLPack capsule, or from any object with `__dlpack__`."""
        if isinstance(source, Tensor):
            return Tensor(name, source._array)
        source = plain(source)
        if on_device(source):
            return Tensor(name, source)
        if not hasattr(source, "__dlpack__") and type(source).__name__ != "PyCapsule":
            raise TritonModelException(
                f"tensor {name!r} needs a DLPack capsule or tensor, not a {type(source).__name__}"
            )
        try:
            array = np.from_dlpack(source if hasattr(source, "__dlpack__") else _Capsule(source))
        except (BufferError, RuntimeError) as error:
            # NumPy cannot import bfloat16 or GPU memory, so fall back to PyTorch.
            if (torch := find_torch()) is None:
                raise TritonModelException(
                    f"NumPy cannot read tensor {name!r}: {error}. Import PyTorch, or pass a CuPy "
                    "or JAX array itself and not its capsule"
                ) from error
            if has_negative_strides(source):
                raise TritonModelException(
                    f"tensor {name!r} has negative strides. Make it contiguous, or pass the array "
                    "itself and not its capsule"
                ) from error
            tensor = torch.from_dlpack(source)
            if on_device(tensor):  # a capsule does not say which library is writing it
                gpu.wait_for_cupy(tensor.get_device())
            array = tensor if on_device(tensor) else from_torch(tensor)
        return Tensor(name, array)


class _Capsule:
    """Wraps a bare capsule in the methods that `np.from_dlpack` requires."""

    def __init__(self, capsule: Any) -> None:
        self._capsule = capsule

    def __dlpack__(self, **options: Any) -> Any:
        return self._capsule

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_CPU


class InferenceRequest(_PartialApi):
    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Iterable[Tensor] = (),
        requested_output_names: Iterable[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: Any = None,
        *,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._request_id = request_id
        self._correlation_id = correlation_id
        self._inputs = list(inputs)
        self._outputs = list(requested_output_names)
        self._model_name, self._model_version = model_name, model_version
        self._flags, self._preferred_memory = flags, preferred_memory
        self._timeout = timeout
        self._parameters = _as_json(parameters)

    def inputs(self) -> list[Tensor]:
        return list(self._inputs)

    def requested_output_names(self) -> list[str]:
        return list(self._outputs)

    def parameters(self) -> str:
        return self._parameters

    def request_id(self) -> str:
        return self._request_id

    def correlation_id(self) -> int | str:
        return self._correlation_id

    def flags(self) -> int:
        return self._flags

    def timeout(self) -> int:
        return self._timeout

    def is_cancelled(self) -> bool:
        return False


class InferenceResponse(_PartialApi):
    def __init__(
        self,
        output_tensors: Iterable[Tensor] = (),
        error: TritonError | str | None = None,
        parameters: Mapping[str, Any] | None = None,
    ) -> None:
        self._tensors = list(output_tensors)
        for tensor in self._tensors:
            if not isinstance(tensor, Tensor):
                raise TritonModelException(
                    f"output_tensors must hold Tensors, not a {type(tensor).__name__}"
                )
        self._error = error if isinstance(error, TritonError | None) else TritonError(error)
        self._parameters = _as_json(parameters)

    def output_tensors(self) -> list[Tensor]:
        return list(self._tensors)

    def has_error(self) -> bool:
        return self._error is not None

    def error(self) -> TritonError | None:
        return self._error

    def parameters(self) -> str:
        return self._parameters


def _as_json(parameters: Mapping[str, Any] | None) -> str:
    if not parameters:
        return "{}"
    values = {k: v.item() if isinstance(v, np.generic) else v for k, v in parameters.items()}
    try:
        return json.dumps(values)
    except (TypeError, ValueError) as error:
        raise TritonModelException(f"the parameters {list(values)} must be JSON: {error}") from None

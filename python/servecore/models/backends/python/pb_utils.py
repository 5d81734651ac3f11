"""The module that a model imports as `triton_python_backend_utils`."""

import enum
import logging
from collections.abc import Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore.models.backends.base import InstanceSpec
from servecore.models.backends.python.calls import MemoryType, PreferredMemory
from servecore.models.backends.python.messages import (
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
    unsupported,
)
from servecore.models.backends.python.model_config import ModelConfig
from servecore.models.backends.strings import as_bytes
from servecore.models.config.datatypes import DATA_TYPES, data_type_of, numpy_dtype
from servecore.models.config.types import Config

NAME = "triton_python_backend_utils"


class LogLevel(enum.IntEnum):
    VERBOSE = logging.DEBUG
    INFO = logging.INFO
    WARNING = logging.WARNING
    ERROR = logging.ERROR


class Logger:
    """Triton's `Logger`, for one model. Each record has the file and line of the model's call."""

    VERBOSE, INFO, WARNING, ERROR = LogLevel
    LogLevel = LogLevel

    def __init__(self, model: str) -> None:
        self._log = logging.getLogger(f"servecore.models.python.{model}").log

    def __getattr__(self, name: str) -> Any:
        raise unsupported("Logger", name)

    def log(self, message: str, level: int = logging.INFO) -> None:
        self._log(int(level), message, stacklevel=2)

    def log_verbose(self, message: str) -> None:
        self._log(logging.DEBUG, message, stacklevel=2)

    def log_info(self, message: str) -> None:
        self._log(logging.INFO, message, stacklevel=2)

    def log_warn(self, message: str) -> None:
        self._log(logging.WARNING, message, stacklevel=2)

    def log_error(self, message: str) -> None:
        self._log(logging.ERROR, message, stacklevel=2)


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    return _tensor_named(inference_request.inputs(), name)


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return _tensor_named(inference_response.output_tensors(), name)


def get_input_config_by_name(model_config: Config, name: str) -> Config | None:
    return _entry_named(model_config.get("input", ()), name)


def get_output_config_by_name(model_config: Config, name: str) -> Config | None:
    return _entry_named(model_config.get("output", ()), name)


def _tensor_named(tensors: Iterable[Tensor], name: str) -> Tensor | None:
    for tensor in tensors:
        if tensor._name == name:
            return tensor
    return None


def _entry_named(entries: Iterable[Config], name: str) -> Config | None:
    return next((entry for entry in entries if entry["name"] == name), None)


def using_decoupled_model_transaction_policy(model_config: Config) -> bool:
    return bool(model_config.get("model_transaction_policy", {}).get("decoupled"))


def triton_string_to_numpy(triton_type_string: str) -> Any:
    return numpy_dtype(triton_type_string).type


def triton_to_numpy_type(data_type: int) -> Any:
    known = 1 <= data_type <= len(DATA_TYPES)
    return triton_string_to_numpy(DATA_TYPES[data_type - 1]) if known else None


def numpy_to_triton_type(data_type: Any) -> int | None:
    name = data_type_of(np.dtype(data_type))
    return DATA_TYPES.index(name) + 1 if name else None


def serialize_byte_tensor(input_tensor: NDArray[Any]) -> bytes | None:
    """Encode the strings in C order, each preceded by its length as a little-endian uint32."""
    if data_type_of(input_tensor.dtype) != "TYPE_STRING":
        return None
    items = as_bytes(input_tensor).ravel().tolist()
    return b"".join(len(item).to_bytes(4, "little") + item for item in items)


def deserialize_bytes_tensor(encoded_tensor: Any) -> NDArray[np.object_]:
    data, end = bytes(encoded_tensor), 0
    items: list[bytes] = []
    while end < len(data):
        start = end + 4
        end = start + int.from_bytes(data[end:start], "little")
        if end > len(data):
            raise TritonModelException(f"the bytes tensor ends inside element {len(items)}")
        items.append(data[start:end])
    return np.array(items, dtype=object)


_EXPORTS = (
    InferenceResponse,
    MemoryType,
    ModelConfig,
    PreferredMemory,
    Tensor,
    TritonError,
    TritonModelException,
    deserialize_bytes_tensor,
    get_input_config_by_name,
    get_input_tensor_by_name,
    get_output_config_by_name,
    get_output_tensor_by_name,
    numpy_to_triton_type,
    serialize_byte_tensor,
    triton_string_to_numpy,
    triton_to_numpy_type,
    using_decoupled_model_transaction_policy,
)


def _missing(name: str) -> Any:
    raise unsupported(NAME, name)


def make_module(spec: InstanceSpec, request_class: type[InferenceRequest]) -> ModuleType:
    """Build the `triton_python_backend_utils` module for one instance."""
    folder = str(spec.file.parent.absolute())
    module = ModuleType(NAME)
    vars(module).update(
        {export.__name__: export for export in _EXPORTS},
        **MemoryType.__members__,
        InferenceRequest=request_class,
        Logger=Logger(spec.name),
        get_model_dir=lambda: folder,
        TRITON_STRING_TO_NUMPY={
            name: triton_string_to_numpy(name) for name in DATA_TYPES if name != "TYPE_BF16"
        },
        __getattr__=_missing,
        __spec__=ModuleSpec(NAME, None),
    )
    return module

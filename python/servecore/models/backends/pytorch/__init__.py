"""The `pytorch` backend."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from servecore.errors import InferenceError, InvalidConfig, InvalidRequest
from servecore.models.backends.base import Backend, InstanceSpec, Tensors
from servecore.models.backends.device_tensors import exportable, is_torch, on_device, own_copy
from servecore.models.backends.options import read_options
from servecore.models.backends.pytorch.programs import Program, load_program
from servecore.models.backends.strings import as_bytes, as_text
from servecore.models.backends.torch_arrays import from_torch, import_torch, to_torch
from servecore.models.config.parameters import parse_flag
from servecore.values import gpu

_OPTIONS = {"INFERENCE_MODE": parse_flag, "DISABLE_OPTIMIZED_EXECUTION": parse_flag}
_INDEXED = re.compile(r".*__([0-9]+)")


class PyTorchBackend(Backend):
    """Runs an exported program (`model.pt2`) or a TorchScript module (`model.pt`)."""

    filenames = ("model.pt2", "model.pt")
    is_self_contained = True

    def __init__(self, spec: InstanceSpec) -> None:
        super().__init__(spec)
        options = read_options("pytorch", spec, _OPTIONS)
        self._torch = torch = import_torch()
        if spec.gpu is not None and spec.gpu >= torch.cuda.device_count():
            raise InvalidConfig(
                f"this instance is for GPU {spec.gpu}, but PyTorch {torch.__version__} sees "
                f"{torch.cuda.device_count()} GPUs. Install a build for CUDA, or use KIND_CPU"
            )
        self._device = "cpu" if spec.gpu is None else f"cuda:{spec.gpu}"
        self.takes_device_tensors = spec.gpu is not None
        self._mode = torch.inference_mode if options.get("INFERENCE_MODE", True) else torch.no_grad
        self._optimize = not options.get("DISABLE_OPTIMIZED_EXECUTION", False)
        keeps_devices = spec.keeps_devices and self._may_keep_gpu()
        self._program = load_program(torch, spec.file, None if keeps_devices else self._device)

        inputs = [entry["name"] for entry in self.config.get("input", ())]
        self._arguments = _bind(inputs, self._program, InvalidConfig) if inputs else None
        self._outputs = [entry["name"] for entry in self.config.get("output", ())]

    @classmethod
    def prefers_gpu(cls) -> bool:
        return bool(import_torch().cuda.is_available())

    @classmethod
    def _may_keep_gpu(cls) -> bool:
        return bool(import_torch().cuda.is_available())

    def infer(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        arguments = self._arguments or _bind(list(inputs), self._program, InvalidRequest)
        for name, argument in arguments.items():
            if name not in inputs and argument in self._program.required:
                raise InvalidRequest(f"input {name!r} is missing, and forward has no default")
        with self._mode(), self._torch.jit.optimized_execution(self._optimize):
            values = {
                arguments[name]: self._to_torch(name, x, arguments[name])
                for name, x in inputs.items()
            }
            try:
                result = self._program.run(values)
            except Exception as error:
                raise InferenceError(f"{type(error).__name__}: {error}") from error
            named = _name_outputs(result, self._outputs or outputs, declared=bool(self._outputs))
            for name in outputs:
                if name not in named:
                    error_type = InferenceError if self._outputs else InvalidRequest
                    returned = ", ".join(_name_outputs(result, (), declared=False))
                    raise error_type(f"there is no output {name!r}: forward returned {returned}")
        # Copy the outputs outside inference mode, or the caller could not write to the copies.
        keep_on_device = any(map(on_device, inputs.values()))
        copies = {
            name: self._from_torch(name, named[name], keep_on_device) for name in outputs or named
        }
        if keep_on_device:  # another library may reuse an input's memory once `values` is gone
            gpu.wait_for(values.values())
        return copies

    def close(self) -> None:
        del self._program

    def _to_torch(self, name: str, array: Any, argument: str) -> Any:
        if on_device(array):
            array = exportable(array)
            tensor = array if is_torch(array) else self._torch.from_dlpack(array)
            # An exported program may assume this layout.
            return tensor.to(self._device).contiguous()
        if array.dtype.kind == "O":
            return as_text(name, array).tolist()  # TorchScript takes List[str]
        try:
            tensor = to_torch(self._torch, array)
        except TypeError:
            raise InvalidRequest(
                f"input {name!r} has dtype {array.dtype}, which PyTorch cannot take from NumPy"
            ) from None
        return tensor.to(self._program.devices.get(argument, self._device))

    def _from_torch(self, name: str, value: Any, keep_on_device: bool) -> Any:
        if isinstance(value, self._torch.Tensor):
            if keep_on_device and value.is_cuda:
                return own_copy(value)  # The output may alias an input, a weight or a buffer.
            return from_torch(value)
        if isinstance(value, str) or _is_strings(value):
            return as_bytes(np.array(value, dtype=object))
        if isinstance(value, int | float):
            return np.array(value)
        raise InferenceError(f"output {name!r} is a {type(value).__name__}, not a tensor")


def _is_strings(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _indices(names: Sequence[str]) -> list[int] | None:
    """Return each name's index if every name has the form NAME__INDEX, or else None."""
    indices = [int(match[1]) for name in names if (match := _INDEXED.fullmatch(name))]
    return indices if len(indices) == len(names) else None


def _bind(names: list[str], program: Program, error_type: type[Exception]) -> dict[str, str]:
    """Map input names to forward's arguments: by name, by NAME__INDEX, or in the config's order."""
    arguments = program.arguments
    takes = f"forward takes ({', '.join(arguments or ())})"
    if arguments is None or set(names) <= set(arguments):
        bound = {name: name for name in names}
    else:
        indices = _indices(names)
        if indices is None and error_type is InvalidRequest:
            # The names come from a request, whose order must not affect the answer.
            unknown = next(name for name in names if name not in arguments)
            raise error_type(f"unknown input {unknown!r}: {takes}")
        bound = {}
        for name, index in zip(names, indices or range(len(names)), strict=True):
            if index >= len(arguments):
                raise error_type(f"input {name!r} would be argument {index}, but {takes}")
            if arguments[index] in bound.values():
                raise error_type(f"input {name!r} has the same index as another input")
            bound[name] = arguments[index]
    for argument in program.required:
        if argument not in bound.values():
            raise error_type(f"no input gives the argument {argument!r}: {takes}")
    return bound


def _name_outputs(result: Any, names: Sequence[str], *, declared: bool) -> dict[str, Any]:
    """Name the values that forward returned: by key, by NAME__INDEX, or in the order of `names`.

    Order is used only if the config `declared` the names. Otherwise values without keys are named
    OUTPUT__0, OUTPUT__1 and so on.
    """
    if hasattr(result, "_asdict") and set(names) <= set(result._fields):
        result = result._asdict()
    indices = _indices(names)
    if isinstance(result, Mapping):
        if not indices or any(name in result for name in names):
            return {str(key): value for key, value in result.items()}
        values = list(result.values())
    elif isinstance(result, tuple | list) and not _is_strings(result):
        values = list(result)
    else:
        values = [result]
    if not names or (indices is None and not declared):
        return {f"OUTPUT__{index}": value for index, value in enumerate(values)}
    pairs = zip(names, indices or range(len(names)), strict=True)
    return {name: values[index] for name, index in pairs if index < len(values)}

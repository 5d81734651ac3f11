"""The `python` backend, which runs an unmodified Triton `model.py` in this process."""

import contextlib
import inspect
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from servecore.errors import InferenceError, InvalidConfig, InvalidRequest
from servecore.models.backends.base import BatchBackend, InstanceSpec, Request, Tensors
from servecore.models.backends.device_tensors import on_device, own_copy
from servecore.models.backends.options import check_settings, logger
from servecore.models.backends.python import pb_utils
from servecore.models.backends.python.calls import CurrentBatch, request_class
from servecore.models.backends.python.event_loop import EventLoopThread
from servecore.models.backends.python.imports import ModelImporter
from servecore.models.backends.python.messages import (
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
)
from servecore.models.backends.python.model_config import (
    ModelConfig,
    apply_completed,
    check_data_types,
    server_config,
)
from servecore.models.backends.strings import as_bytes
from servecore.models.config.types import Config
from servecore.models.forks import Forked
from servecore.values import gpu

__all__ = ["PythonBackend"]


class PythonBackend(BatchBackend):
    """One `TritonPythonModel` object, with a private copy of the model's modules."""

    filenames = ("model.py",)
    _takes_every_gpu = False  # most never use one, and each instance is a copy in this process

    def __init__(self, spec: InstanceSpec) -> None:
        super().__init__(spec)
        check_settings("python", spec, {})
        if spec.file.suffix != ".py" or not spec.file.is_file():
            raise InvalidConfig(f"the python backend needs a .py file, and {spec.file} is not one")
        if "EXECUTION_ENV_PATH" in spec.config.get("parameters", {}):
            logger.warning("%s: EXECUTION_ENV_PATH is ignored; it runs in this process", spec.name)
        self.takes_device_tensors = _takes_device_tensors(spec.config)
        self._name = spec.instance_name
        self._model: Any = None
        self._loop: EventLoopThread | None = None
        self._batch = CurrentBatch()
        self._request_class = request_class(self._batch)
        utils = pb_utils.make_module(spec, self._request_class)
        self._importer = ModelImporter(spec.location, spec.file, {pb_utils.NAME: utils})
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._release)
            self._call(self._load, spec)
            on_failure.pop_all()

    @classmethod
    def prefers_gpu(cls) -> bool:
        return True

    def _infer_batch(self, requests: list[Request]) -> list[Tensors | Exception]:
        messages = [_as_message(request, self._request_class) for request in requests]
        try:
            self._batch.caller = requests[0].caller
            responses = self._call(self._model.execute, messages)
        except Forked:
            raise
        except Exception as error:
            raise InferenceError(f"execute raised {type(error).__name__}: {error}") from error
        finally:
            self._batch.caller = None
        _check_responses(responses, len(requests))
        return [
            _read_response(response, request.outputs)
            for request, response in zip(requests, responses, strict=True)
        ]

    def _stack(self) -> str:
        return self._loop.stack() if self._loop else ""

    def close(self) -> None:
        self._batch.caller = None  # in case an interrupt left it set
        try:
            if hasattr(self._model, "finalize"):
                self._call(self._model.finalize)
        finally:
            self._release()

    def _load(self, spec: InstanceSpec) -> None:
        model_class: Any = getattr(self._importer.import_main(), "TritonPythonModel", None)
        if model_class is None:
            raise InvalidConfig(f"{spec.file} defines no class TritonPythonModel")
        config = server_config(spec)
        if spec.auto_complete_config and hasattr(model_class, "auto_complete_config"):
            completed = model_class.auto_complete_config(ModelConfig(json.dumps(config)))
            if not isinstance(completed, ModelConfig):
                raise InvalidConfig(
                    "auto_complete_config must return the ModelConfig that it was given, not "
                    f"{type(completed).__name__}"
                )
            config = completed.as_dict()
            apply_completed(self.config, config)
        check_data_types(config)
        self._model = model_class()
        if not callable(getattr(self._model, "execute", None)):
            raise InvalidConfig(f"the TritonPythonModel in {spec.file} has no execute method")
        if hasattr(self._model, "initialize"):
            self._call(self._model.initialize, _initialize_args(spec, config))

    def _call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call the model's code, and await the result if it is awaitable.

        Triton gives a model its own process, so a model may call `sys.exit`. Here that raises
        RuntimeError instead.
        """
        try:
            result = function(*args)
            if inspect.isawaitable(result):
                self._loop = self._loop or EventLoopThread(self._name)
                result = self._loop.run(result)
        except SystemExit as error:
            raise RuntimeError(f"the model called sys.exit({error.code!r})") from error
        return result

    def _release(self) -> None:
        if self._loop is not None:
            self._loop.close()
        self._model = self._loop = None
        self._importer.close()
        del self._importer


def _takes_device_tensors(config: Config) -> bool:
    key = "FORCE_CPU_ONLY_INPUT_TENSORS"
    value = config.get("parameters", {}).get(key, {"string_value": "yes"}).get("string_value", "")
    if value not in ("yes", "no"):
        raise InvalidConfig(f"the parameter {key!r} is {value!r}, but must be yes or no")
    return bool(value == "no")


def _initialize_args(spec: InstanceSpec, config: Config) -> dict[str, str]:
    kind = "CPU" if spec.gpu is None else "GPU"
    return {
        "model_config": json.dumps(config),
        "model_instance_kind": "MODEL" if spec.keeps_devices else kind,
        "model_instance_name": spec.instance_name,
        "model_instance_device_id": str(spec.gpu or 0),
        "model_repository": str(spec.location.absolute()),
        "model_version": str(spec.version),
        "model_name": spec.name,
    }


def _as_message(request: Request, message_class: type[InferenceRequest]) -> InferenceRequest:
    try:
        return message_class(
            inputs=[
                Tensor(name, array if on_device(array) else np.array(array, order="C"))
                for name, array in request.inputs.items()
            ],
            requested_output_names=request.outputs,
            parameters=request.parameters,
        )
    except TritonModelException as error:
        raise InvalidRequest(str(error)) from None


def _check_responses(responses: Any, count: int) -> None:
    got = type(responses).__name__
    if isinstance(responses, list | tuple):
        if len(responses) == count and all(isinstance(r, InferenceResponse) for r in responses):
            return
        got = f"[{', '.join(type(item).__name__ for item in responses)}]"
    raise InferenceError(
        f"execute must return a list of one InferenceResponse for each request, not {got}"
    )


def _read_response(response: InferenceResponse, wanted: Sequence[str]) -> Tensors | Exception:
    if (error := response.error()) is not None:
        if error.code() == TritonError.INVALID_ARG:
            return InvalidRequest(error.message())
        failure = InferenceError(error.message())
        failure.code = error.code().name
        return failure
    outputs: Tensors = {}
    for tensor in response.output_tensors():
        name, array = tensor.name(), tensor._array
        if name in outputs:
            return InferenceError(f"execute returned output {name!r} twice")
        if not wanted or name in wanted:
            if not tensor.is_cpu():
                outputs[name] = own_copy(array)
            else:
                outputs[name] = as_bytes(array) if array.dtype.kind in "OSUT" else array.copy()
    gpu.wait_for(outputs.values())  # before the model's own stream can reuse what they copy
    return outputs

"""`InferenceRequest.exec` and `async_exec`, with which a Python model calls another model."""

import asyncio
import enum
import json
from collections.abc import Awaitable, Mapping
from typing import Any

from servecore.errors import (
    DeadlineExceeded,
    Error,
    InvalidRequest,
    ModelNotFound,
    ModelUnavailable,
)
from servecore.models.backends.calls import Call, Caller
from servecore.models.backends.device_tensors import host_copies, private_copy
from servecore.models.backends.python.messages import (
    ErrorCode,
    InferenceRequest,
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
)
from servecore.values import gpu

_CODES = {
    ModelNotFound: ErrorCode.NOT_FOUND,
    InvalidRequest: ErrorCode.INVALID_ARG,
    ModelUnavailable: ErrorCode.UNAVAILABLE,
    DeadlineExceeded: ErrorCode.UNAVAILABLE,
}


class MemoryType(enum.IntEnum):
    TRITONSERVER_MEMORY_GPU = 0
    TRITONSERVER_MEMORY_CPU = 1


class PreferredMemory:
    """Outputs are copied to the host if that is preferred, and are never moved to a GPU."""

    def __init__(self, preferred_memory_type: int, preferred_device_id: int = 0) -> None:
        self.is_host = preferred_memory_type == MemoryType.TRITONSERVER_MEMORY_CPU


class CurrentBatch:
    """An instance runs one batch at a time, so a call from any of its threads belongs to that."""

    caller: Caller | None = None


class CallingRequest(InferenceRequest):
    _batch: CurrentBatch  # see `request_class`

    def exec(self, decoupled: bool = False) -> InferenceResponse:
        caller, call = self._begin(decoupled)
        try:
            return self._response(caller.run(call))
        except Error as error:
            return _error_response(error)

    def async_exec(self, decoupled: bool = False) -> Awaitable[InferenceResponse]:
        """As in Triton, the call starts whether or not it is awaited, if an event loop runs."""
        caller, call = self._begin(decoupled)
        copies = {name: private_copy(array) for name, array in call.inputs.items()}
        gpu.wait_for(copies.values())  # the call may start under another stream
        response = self._async_exec(caller, call._replace(inputs=copies))
        return asyncio.ensure_future(response) if asyncio._get_running_loop() else response

    async def _async_exec(self, caller: Caller, call: Call) -> InferenceResponse:
        try:
            return self._response(await caller.async_run(call))
        except Error as error:
            return _error_response(error)

    def _begin(self, decoupled: bool) -> tuple[Caller, Call]:
        if (caller := self._batch.caller) is None:
            raise TritonModelException(
                "a model may call another only while its execute is running, and so not from "
                "initialize or finalize"
            )
        if decoupled:
            raise TritonModelException("decoupled=True is not supported by servecore")
        if not (name := _text(self._model_name, "model_name")):
            raise TritonModelException("a request needs a model_name in order to be executed")
        if not all(isinstance(tensor, Tensor) for tensor in self._inputs):
            raise TritonModelException(f"the inputs for {name!r} must all be Tensors")
        inputs = {tensor.name(): tensor._array for tensor in self._inputs}
        if len(inputs) < len(self._inputs):
            raise TritonModelException(f"two of the inputs for {name!r} have the same name")
        if not hasattr(self._timeout, "__index__") or self._timeout < 0:
            raise TritonModelException(
                f"timeout must be a whole number of microseconds, not {self._timeout!r}"
            )
        outputs = [_text(output, "an output's name") for output in self._outputs]
        parameters = json.loads(self._parameters)
        return caller, Call(name, self._model_version, inputs, outputs, parameters, self._timeout)

    def _response(self, outputs: Mapping[str, Any]) -> InferenceResponse:
        if self._preferred_memory and self._preferred_memory.is_host:
            outputs = host_copies(dict(outputs))
        return InferenceResponse([Tensor(name, array) for name, array in outputs.items()])


def request_class(batch: CurrentBatch) -> type[InferenceRequest]:
    """Return one instance's own `InferenceRequest`."""
    return type("InferenceRequest", (CallingRequest,), {"_batch": batch})


def _text(name: object, what: str) -> str:
    """A name that was read from a string tensor is bytes."""
    if not isinstance(name, str | bytes):
        raise TritonModelException(f"{what} must be a str, not {type(name).__name__}")
    return name.decode(errors="replace") if isinstance(name, bytes) else str(name)


def _error_response(error: Error) -> InferenceResponse:
    reported = ErrorCode[getattr(error, "code", "INTERNAL")]
    code = next((code for kind, code in _CODES.items() if isinstance(error, kind)), reported)
    return InferenceResponse(error=TritonError(str(error), code))

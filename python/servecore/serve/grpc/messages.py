"""Inference requests and responses. A request has the same cache key as it has over HTTP."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tritonclient.grpc import service_pb2

from servecore.errors import InferenceError, InvalidRequest
from servecore.models import Outputs
from servecore.models.backends.device_tensors import host_copies
from servecore.serve import datatypes, raw_tensors
from servecore.serve.classification import class_count
from servecore.serve.errors import brief
from servecore.serve.grpc import contents, wire
from servecore.serve.parameters import model_parameters

RAW_INPUTS = service_pb2.ModelInferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER
_RAW_OUTPUTS = service_pb2.ModelInferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_INPUTS = service_pb2.ModelInferRequest.INPUTS_FIELD_NUMBER
_CONTENTS = service_pb2.ModelInferRequest.InferInputTensor.CONTENTS_FIELD_NUMBER
_MAX_TENSOR_FIELDS = 128
_MAX_HEAD_BYTES = 1 << 22  # protobuf decodes these with the GIL held


class Request(NamedTuple):
    message: Any  # a `ModelInferRequest`, without its tensors' data
    raw: list[memoryview]
    contents: list[list[memoryview]]  # each input's `InferTensorContents`


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Options:
    """What a request asks for, other than its model and inputs."""

    outputs: list[str] | None
    classes: dict[str, int]  # of the outputs that are to be classified
    parameters: dict[str, Any] | None
    priority: int
    timeout_us: int


def parse_request(head: wire.Data, raw: list[memoryview]) -> Request:
    """`head` and `raw` are the message, split at `RAW_INPUTS`."""
    head, inputs = wire.split(head, _INPUTS)
    pieces, typed = [head], []
    for tensor in inputs:
        described, values = wire.split(tensor, _CONTENTS, _MAX_TENSOR_FIELDS)
        pieces += wire.field(_INPUTS, described)
        typed.append(values)
    if sum(map(len, pieces)) > _MAX_HEAD_BYTES:
        raise InvalidRequest(f"a request may have {_MAX_HEAD_BYTES} bytes besides its tensors")
    return Request(wire.decode(service_pb2.ModelInferRequest, b"".join(pieces)), raw, typed)


def values_of(parameters: Mapping[str, Any]) -> dict[str, Any]:
    """Return a message's parameters as Python values."""
    values = {}
    for name in parameters:
        if (choice := parameters[name].WhichOneof("parameter_choice")) is None:
            raise InvalidRequest(f"the parameter {brief(name)} has no value")
        values[name] = getattr(parameters[name], choice)
    return values


def count_strings(request: Any) -> int:
    """Return how many BYTES elements the inputs' shapes declare."""
    shapes = (_shape_of(tensor) for tensor in request.inputs if tensor.datatype == "BYTES")
    return sum(map(math.prod, shapes))


def parse_options(request: Any) -> Options:
    parameters = values_of(request.parameters)
    parameters.pop("triton_enable_empty_final_response", None)  # each response is the final one
    priority, timeout_us = _pop_count(parameters, "priority"), _pop_count(parameters, "timeout")
    classes = {
        name: class_count(name, _tensor_parameters(output).get("classification"))
        for name, output in _by_name(request.outputs, "outputs").items()
    }
    return Options(
        outputs=list(classes) or None,
        classes={name: count for name, count in classes.items() if count},
        parameters=model_parameters(parameters),
        priority=priority,
        timeout_us=timeout_us,
    )


def parse_inputs(
    request: Any, raw: list[memoryview], typed: list[list[memoryview]]
) -> dict[str, Any]:
    """Return the request's input arrays, which may be views of `raw`."""
    if raw and len(raw) != len(request.inputs):
        raise InvalidRequest(
            f"the request has {len(request.inputs)} inputs, but {len(raw)} raw_input_contents"
        )
    if count_strings(request) > raw_tensors.MAX_STRINGS:
        raise InvalidRequest(f"a request may have {raw_tensors.MAX_STRINGS} BYTES elements")
    inputs = {}
    for index, (name, tensor) in enumerate(_by_name(request.inputs, "inputs").items()):
        _tensor_parameters(tensor)
        shape = _shape_of(tensor)
        try:
            dtype = datatypes.dtype_named(tensor.datatype)
            if not raw:
                inputs[name] = contents.to_array(typed[index], tensor.datatype, dtype, shape)
            elif any(typed[index]):
                raise InvalidRequest("it has contents, but the request has raw_input_contents")
            else:
                inputs[name] = raw_tensors.from_bytes(raw[index], dtype, shape)
        except InvalidRequest as error:
            raise InvalidRequest(f"input {brief(name)}: {error}") from None
    return inputs


def format_response(request: Any, outputs: Outputs, *, streamed: bool) -> bytes:
    """Return a `ModelInferResponse`, or if `streamed`, a `ModelStreamInferResponse`."""
    response = service_pb2.ModelInferResponse(
        model_name=request.model_name, model_version=str(outputs.version), id=request.id
    )
    response.parameters["cached"].bool_param = outputs.cached
    if streamed:
        response.parameters["triton_final_response"].bool_param = True
    pieces: list[wire.Data] = []
    for name, array in outputs.items():
        if type(array) is not np.ndarray:
            array = host_copies({name: array})[name]
        if (datatype := datatypes.name_of(array.dtype)) is None:
            raise InferenceError(
                f"output {name!r} has dtype {array.dtype}, which gRPC cannot carry"
            )
        response.outputs.add(name=name, datatype=datatype, shape=array.shape)
        pieces += wire.field(_RAW_OUTPUTS, raw_tensors.to_bytes(array))
    pieces.insert(0, response.SerializeToString())
    if streamed:
        pieces = wire.field(
            service_pb2.ModelStreamInferResponse.INFER_RESPONSE_FIELD_NUMBER, *pieces
        )
    return b"".join(pieces)


def format_stream_error(request_id: str, message: str) -> bytes:
    response = service_pb2.ModelStreamInferResponse(error_message=message)
    response.infer_response.id = request_id
    response.infer_response.parameters["triton_final_response"].bool_param = True
    data: bytes = response.SerializeToString()
    return data


def _pop_count(parameters: dict[str, Any], name: str) -> int:
    if type(value := parameters.pop(name, 0)) is not int or value < 0:
        raise InvalidRequest(
            f"the parameter {name} must be an integer, 0 or more, not {brief(value)}"
        )
    return value


def _by_name(listed: Sequence[Any], kind: str) -> dict[str, Any]:
    if len(listed) > raw_tensors.MAX_TENSORS:
        raise InvalidRequest(f"a request may have {raw_tensors.MAX_TENSORS} {kind}")
    found = {}
    for tensor in listed:
        if tensor.name in found:
            raise InvalidRequest(f"two of the {kind} are named {brief(tensor.name)}")
        found[tensor.name] = tensor
    return found


def _tensor_parameters(tensor: Any) -> dict[str, Any]:
    if "shared_memory_region" in (parameters := values_of(tensor.parameters)):
        raise InvalidRequest(
            f"{brief(tensor.name)} asks for shared_memory_region, which is not supported"
        )
    return parameters


def _shape_of(tensor: Any) -> tuple[int, ...]:
    try:
        return raw_tensors.check_shape(tensor.shape)
    except InvalidRequest as error:
        raise InvalidRequest(f"input {brief(tensor.name)}: {error}") from None

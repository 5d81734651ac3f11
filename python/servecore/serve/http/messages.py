"""Inference requests and responses, with the extension for binary tensors."""

import dataclasses
import functools
import json
import math
from typing import Any

import numpy as np

from servecore.errors import InferenceError, InvalidRequest
from servecore.models import Outputs
from servecore.models.backends.device_tensors import host_copies
from servecore.models.config.datatypes import numpy_dtype
from servecore.models.runtime.signature import Signature
from servecore.serve import datatypes
from servecore.serve.classification import class_count, classify
from servecore.serve.errors import brief
from servecore.serve.http import tensors
from servecore.serve.http.bodies import field, parse_object
from servecore.serve.http.statuses import HttpError

_MAX_TENSORS = 4096
_MAX_CACHED_HEAD_BYTES = 2048
_TRANSPORT_PARAMETERS = {"binary_data_output", "priority", "timeout"}
_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")

_to_json = json.JSONEncoder(separators=(",", ":")).encode
_quote = json.encoder.encode_basestring_ascii


@dataclasses.dataclass(frozen=True, slots=True)
class _Input:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    data: list[Any] | int  # the elements, or the size of their binary data


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Head:
    """The parsed JSON part of a request. It is cached and shared, so it must not be changed."""

    length: int
    inputs: list[_Input]
    binary_by_default: bool
    id: str | None = None
    strings: int = 0  # how many BYTES elements the inputs have
    outputs: list[str] | None = None
    binary_outputs: dict[str, bool] = dataclasses.field(default_factory=dict)
    classes: dict[str, int] = dataclasses.field(default_factory=dict)
    parameters: dict[str, Any] | None = None
    priority: int = 0
    timeout_us: int = 0

    @property
    def is_all_binary(self) -> bool:
        if self.classes:
            return False
        return all(self.binary_outputs.values()) if self.outputs else self.binary_by_default


def parse_head(body: bytes, json_length: int | None, limit: int) -> Head:
    end = len(body) if json_length is None else json_length
    if end > len(body):
        raise InvalidRequest(
            f"Inference-Header-Content-Length is {end}, but the body has {len(body)} bytes"
        )
    # With binary tensors, the JSON holds no data, so a client's requests usually have the same one.
    use_cache = end < len(body) and end <= _MAX_CACHED_HEAD_BYTES
    return (_cached_head if use_cache else _parse_head)(body[:end], limit)


def parse_inputs(head: Head, body: bytes) -> dict[str, Any]:
    """Return the request's input arrays, which may be views of the body."""
    inputs, view, end = {}, memoryview(body), head.length
    for tensor in head.inputs:
        try:
            if isinstance(tensor.data, list):
                inputs[tensor.name] = tensors.from_list(tensor.data, tensor.dtype, tensor.shape)
                continue
            start, end = end, end + tensor.data
            if end > len(body):
                raise InvalidRequest(
                    f"its binary_data_size is {tensor.data}, but {len(body) - start} bytes are left"
                )
            inputs[tensor.name] = tensors.from_bytes(view[start:end], tensor.dtype, tensor.shape)
        except InvalidRequest as error:
            raise InvalidRequest(f"input {brief(tensor.name)}: {error}") from None
    if end < len(body):
        raise InvalidRequest(f"the body has {len(body) - end} bytes that belong to no input")
    return inputs


def parse_raw(body: bytes, signature: Signature) -> tuple[Head, dict[str, Any]]:
    """Read a body that has no JSON: one row of a model's only input."""
    specs = list(signature.inputs.items())
    if len(specs) != 1 or specs[0][1].dims.count(-1) > 1:
        raise InvalidRequest(
            "Inference-Header-Content-Length is 0, which needs a model that declares one input, "
            "with one variable extent at most"
        )
    name, spec = specs[0]
    dtype, dims = numpy_dtype(spec.data_type), (1,) * (signature.max_batch_size > 0) + spec.dims
    count = 1 if dtype.kind == "O" else len(body) // dtype.itemsize
    shape = tuple(count // (abs(math.prod(dims)) or 1) if n == -1 else n for n in dims)
    if dtype.kind == "O":
        body = len(body).to_bytes(4, "little") + body
    head = Head(length=0, inputs=[_Input(name, dtype, shape, len(body))], binary_by_default=True)
    return head, parse_inputs(head, body)


def format_response(model: str, head: Head, outputs: Outputs) -> tuple[bytes, int | None]:
    """Return the body, and the length of its JSON part if binary data follows it."""
    # The JSON is built from strings, because one call of the encoder takes longer than a whole hit.
    described, pieces = [], []
    if head.classes:
        outputs = classify(outputs, head.classes)
    for name, array in outputs.items():
        if type(array) is not np.ndarray:
            array = host_copies({name: array})[name]
        if (datatype := datatypes.name_of(array.dtype)) is None:
            raise InferenceError(
                f"output {name!r} has dtype {array.dtype}, which HTTP cannot carry"
            )
        entry = f'"name":{_quote(name)},"datatype":"{datatype}","shape":{list(array.shape)}'
        if head.binary_outputs.get(name, head.binary_by_default):
            pieces.append(tensors.to_bytes(array))
            described.append(f'{{{entry},"parameters":{{"binary_data_size":{len(pieces[-1])}}}}}')
            continue
        try:
            described.append(f'{{{entry},"data":{_to_json(tensors.to_list(array))}}}')
        except UnicodeDecodeError:
            raise InvalidRequest(f"output {name!r} is not UTF-8; ask for binary data") from None
    request_id = "" if head.id is None else f'"id":{_quote(head.id)},'
    text = (
        f'{{{request_id}"model_name":{_quote(model)},"model_version":"{outputs.version}",'
        f'"parameters":{{"cached":{"true" if outputs.cached else "false"}}},'
        f'"outputs":[{",".join(described)}]}}'
    ).encode()
    return (b"".join([text, *pieces]), len(text)) if pieces else (text, None)


def _parse_head(text: bytes, limit: int) -> Head:
    request = parse_object(text, limit)
    parameters = field(request, "parameters", dict, {})
    for name in _SEQUENCE_PARAMETERS:
        if parameters.get(name):
            raise InvalidRequest(
                f"the parameter {name} is not supported: no model keeps a sequence"
            )
    inputs = [_parse_input(*named) for named in _entries(request, "inputs", ...).items()]
    strings = sum(math.prod(one.shape) for one in inputs if one.dtype.kind == "O")
    if strings > tensors.MAX_STRINGS:
        raise HttpError(413, f"a request may have {tensors.MAX_STRINGS} BYTES elements")
    binary = field(parameters, "binary_data_output", bool, False)
    outputs, classes = {}, {}
    for name, entry in _entries(request, "outputs", []).items():
        outputs[name] = field(options := _options(name, entry), "binary_data", bool, binary)
        if count := class_count(name, options.get("classification")):
            classes[name] = count
    reserved = _TRANSPORT_PARAMETERS.union(_SEQUENCE_PARAMETERS)
    return Head(
        length=len(text),
        strings=strings,
        id=field(request, "id", str, None),
        inputs=inputs,
        outputs=list(outputs) or None,
        binary_outputs=outputs,
        classes=classes,
        binary_by_default=binary,
        parameters={name: value for name, value in parameters.items() if name not in reserved}
        or None,
        priority=_count(parameters, "priority"),
        timeout_us=_count(parameters, "timeout"),
    )


_cached_head = functools.lru_cache(256)(_parse_head)


def _count(parameters: dict[str, Any], name: str) -> int:
    """A value that Triton would refuse is ignored, as every value was in earlier releases."""
    value = parameters.get(name)
    return value if type(value) is int and 0 < value < 1 << 64 else 0


def _entries(request: dict[str, Any], kind: str, default: Any) -> dict[str, dict[str, Any]]:
    listed, entries = field(request, kind, list, default), {}
    if len(listed) > _MAX_TENSORS:
        raise HttpError(413, f"a request may have {_MAX_TENSORS} {kind}")
    for entry in listed:
        if type(entry) is not dict:
            raise InvalidRequest(f'each of "{kind}" must be an object, not {brief(entry)}')
        if (name := field(entry, "name", str, ..., f" of one of the {kind}")) in entries:
            raise InvalidRequest(f"two of the {kind} are named {brief(name)}")
        entries[name] = entry
    return entries


def _options(name: str, entry: dict[str, Any]) -> dict[str, Any]:
    options: dict[str, Any] = field(entry, "parameters", dict, {})
    if options.get("shared_memory_region"):
        raise InvalidRequest(f"{brief(name)} asks for shared_memory_region, which is not supported")
    return options


def _parse_input(name: str, entry: dict[str, Any]) -> _Input:
    options = _options(name, entry)
    try:
        dtype = datatypes.dtype_named(field(entry, "datatype", str, ...))
        shape = tensors.check_shape(field(entry, "shape", list, ...))
        size = field(options, "binary_data_size", int, None)
        if size is not None and (size < 0 or "data" in entry):
            raise InvalidRequest("it must have data, or else a binary_data_size of 0 or more")
        return _Input(name, dtype, shape, field(entry, "data", list, ...) if size is None else size)
    except InvalidRequest as error:
        raise InvalidRequest(f"input {brief(name)}: {error}") from None

"""Inference requests and responses, with the extension for binary tensors."""

import functools
import io
import json
import math
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from servecore.errors import InferenceError, InvalidRequest
from servecore.models import Outputs
from servecore.models.backends.device_tensors import host_copies
from servecore.models.config.datatypes import numpy_dtype
from servecore.models.runtime.signature import Signature
from servecore.serve import datatypes, raw_tensors
from servecore.serve.classification import class_count, classify
from servecore.serve.errors import brief
from servecore.serve.http import json_fields, tensors
from servecore.serve.http.json_fields import field, select
from servecore.serve.http.statuses import HttpError
from servecore.serve.parameters import model_parameters

_MAX_REMEMBERED_BYTES = 1 << 14  # of a head, or of an output's name
_REQUEST_FIELDS = ("id", "parameters", "inputs", "outputs")
_TENSOR_FIELDS = ("name", "parameters", "datatype", "shape", "data")
_TENSOR_OPTIONS = ("binary_data", "binary_data_size", "classification", "shared_memory_region")
_PLAIN_ID = re.compile(rb'"id": ?"([ !#-\[\]-~]*)"')  # printable ASCII, with no escapes
_GAP = uuid.uuid4().hex  # stands for any id. No client can know it.

_quote = json.encoder.encode_basestring_ascii

# A name, a dtype, a shape, and the tensor or else the size of its binary data.
_Input = tuple[str, np.dtype[Any], tuple[int, ...], tensors.Array | int]


class Head(NamedTuple):
    """The parsed JSON part of a request. It is cached and shared, so it must not be changed."""

    id: str | None
    length: int
    inputs: list[_Input]
    binary_by_default: bool
    is_all_binary: bool  # no output needs more than copying
    strings: int = 0  # how many BYTES elements the inputs have
    outputs: list[str] | None = None
    binary_outputs: Mapping[str, bool] = {}
    classes: Mapping[str, int] = {}
    parameters: dict[str, Any] | None = None
    priority: int = 0
    timeout_us: int = 0


def parse_head(body: bytes | bytearray, json_length: int | None) -> Head:
    end = len(body) if json_length is None else json_length
    if end > len(body):
        raise InvalidRequest(
            f"Inference-Header-Content-Length is {end}, but the body has {len(body)} bytes"
        )
    # A hit repeats an earlier head but for its id, and with binary tensors so does a miss.
    if end <= _MAX_REMEMBERED_BYTES:
        text = body[:end] if type(body) is bytes else bytes(body[:end])
        if (at := text.find(b'"id":')) < 0 or not (found := _PLAIN_ID.match(text, at)):
            if head := _shared_head(text):
                return head
        elif head := _shared_head(text[: found.start(1)], text[found.end(1) :]):
            return tuple.__new__(Head, (found[1].decode(), end, *head[2:]))
    return _parse_head(memoryview(body)[:end])


def parse_inputs(head: Head, body: bytes | bytearray) -> dict[str, Any]:
    """Return the request's input arrays, which may be views of the body."""
    inputs, view, end = {}, memoryview(body), head.length
    for name, dtype, shape, data in head.inputs:
        if not isinstance(data, int):
            # The head may be shared, and a model may write to its inputs.
            inputs[name] = data.copy() if head.length <= _MAX_REMEMBERED_BYTES else data
            continue
        start, end = end, end + data
        try:
            if end > len(body):
                raise InvalidRequest(
                    f"its binary_data_size is {data}, but {len(body) - start} bytes are left"
                )
            inputs[name] = raw_tensors.from_bytes(view[start:end], dtype, shape)
        except InvalidRequest as error:
            raise InvalidRequest(f"input {brief(name)}: {error}") from None
    if end < len(body):
        raise InvalidRequest(f"the body has {len(body) - end} bytes that belong to no input")
    return inputs


def parse_raw(body: bytes | bytearray, signature: Signature) -> tuple[Head, dict[str, Any]]:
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
    head = Head(
        None, 0, [(name, dtype, shape, len(body))], binary_by_default=True, is_all_binary=True
    )
    return head, parse_inputs(head, body)


def format_response(model: str, head: Head, outputs: Outputs) -> tuple[bytes, int | None]:
    """Return the body, and the length of its JSON part if binary data follows it."""
    # The JSON is put together from remembered parts, since encoding it takes longer than a hit.
    if head.classes:
        outputs = classify(outputs, head.classes)
    elif head.is_all_binary and len(outputs) == 1:  # the commonest answer, in fewer steps
        ((name, array),) = outputs.items()
        if type(array) is np.ndarray and len(name) <= _MAX_REMEMBERED_BYTES:
            data = raw_tensors.to_bytes(array)
            answer = _describe_one(
                model, outputs.version, outputs.cached, name, array.dtype, array.shape, len(data)
            )
            opening = b"{" if head.id is None else f'{{"id":{_quote(head.id)},'.encode()
            return b"".join((opening, answer, data)), len(opening) + len(answer)
    text, pieces, comma = io.BytesIO(), [], b""
    text.write(b"{" if head.id is None else f'{{"id":{_quote(head.id)},'.encode())
    text.write(_describe_answer(model, outputs.version, outputs.cached))
    for name, array in outputs.items():
        if type(array) is not np.ndarray:
            array = host_copies({name: array})[name]
        describe = _remembered_output if len(name) <= _MAX_REMEMBERED_BYTES else _describe_output
        if head.is_all_binary or head.binary_outputs.get(name, head.binary_by_default):
            pieces.append(data := raw_tensors.to_bytes(array))
            text.write(comma + describe(name, array.dtype, array.shape, len(data)))
        else:
            text.write(comma + describe(name, array.dtype, array.shape, None))
            try:
                text.writelines(_elements(array, outputs.cached))
            except UnicodeDecodeError:
                raise InvalidRequest(f"output {name!r} is not UTF-8; ask for binary data") from None
            text.write(b"]}")
        comma = b","
    text.write(b"]}")
    if not pieces:
        return text.getvalue(), None
    return b"".join([text.getvalue(), *pieces]), text.tell()


@functools.lru_cache(1024)
def _describe_answer(model: str, version: int, cached: bool) -> bytes:
    return (
        f'"model_name":{_quote(model)},"model_version":"{version}",'
        f'"parameters":{{"cached":{"true" if cached else "false"}}},"outputs":['
    ).encode()


def _describe_output(
    name: str, dtype: np.dtype[Any], shape: tuple[int, ...], binary_size: int | None
) -> bytes:
    """Without a `binary_size`, the text ends where the elements begin."""
    if (datatype := datatypes.name_of(dtype)) is None:
        raise InferenceError(f"output {name!r} has dtype {dtype}, which HTTP cannot carry")
    text = f'{{"name":{_quote(name)},"datatype":"{datatype}","shape":{list(shape)},'
    if binary_size is None:
        return f'{text}"data":['.encode()
    return f'{text}"parameters":{{"binary_data_size":{binary_size}}}}}'.encode()


@functools.lru_cache(1024)
def _describe_one(model: str, version: int, cached: bool, *output: Any) -> bytes:
    return _describe_answer(model, version, cached) + _describe_output(*output) + b"]}"


_remembered_output = functools.lru_cache(1024)(_describe_output)


@functools.lru_cache(512)
def _remembered_elements(dtype: np.dtype[Any], data: bytes) -> bytes:
    return b"".join(tensors.to_json(np.frombuffer(data, dtype)))


def _elements(array: tensors.Array, is_hit: bool) -> Iterable[bytes]:
    if is_hit and array.nbytes <= _MAX_REMEMBERED_BYTES // 4 and array.dtype.kind in "biuf":
        return [_remembered_elements(array.dtype, array.tobytes())]
    return tensors.to_json(array)


@functools.lru_cache(512)
def _shared_head(*parts: bytes) -> Head | None:
    """Parse a whole head, or the parts before and after what may be its id.

    Returns None if the gap is not its id, and for an error, whose message may quote the gap.
    """
    try:
        head = _parse_head(_GAP.encode().join(parts))
    except (InvalidRequest, HttpError):
        return None
    return head if len(parts) == 1 or head.id == _GAP else None


def _parse_head(text: bytes | bytearray | memoryview) -> Head:
    request = json_fields.parse_object(text, _REQUEST_FIELDS)
    binary, priority, timeout_us, own = False, 0, 0, None
    if parameters := json_fields.parameters(field(request, "parameters", dict, {})):
        binary = field(parameters, "binary_data_output", bool, False)
        priority, timeout_us = _count(parameters, "priority"), _count(parameters, "timeout")
        own = model_parameters(parameters)
    inputs, strings = _parse_inputs(request)
    outputs, classes = {}, {}
    for name, _, options in _entries(request, "outputs", []) if "outputs" in request else ():
        outputs[name] = field(options, "binary_data", bool, binary)
        if count := class_count(name, options.get("classification")):
            classes[name] = count
    return Head(
        id=field(request, "id", str, None),
        length=len(text),
        inputs=inputs,
        binary_by_default=binary,
        is_all_binary=all(outputs.values()) and not classes if outputs else binary,
        strings=strings,
        outputs=list(outputs) or None,
        binary_outputs=outputs,
        classes=classes,
        parameters=own,
        priority=priority,
        timeout_us=timeout_us,
    )


def _count(parameters: dict[str, Any], name: str) -> int:
    """A value that Triton would refuse is ignored, as every value was in earlier releases."""
    value = parameters.get(name)
    return value if type(value) is int and 0 < value < 1 << 64 else 0


def _entries(
    request: dict[str, Any], kind: str, default: Any
) -> Iterator[tuple[str, dict[str, Any], dict[str, Any]]]:
    """Yield each tensor's name, fields and parameters. Only a piece's worth are parsed at once."""
    listed, names, size = field(request, kind, list, default), set(), 0
    if len(listed) > raw_tensors.MAX_TENSORS:
        raise HttpError(413, f"a request may have {raw_tensors.MAX_TENSORS} {kind}")
    for entry in json_fields.items(listed):
        if json_fields.kind_of(entry) is not dict:
            raise InvalidRequest(f'each of "{kind}" must be an object, not {brief(entry)}')
        entry = select(entry, _TENSOR_FIELDS)
        if (name := field(entry, "name", str, ..., f" of one of the {kind}")) in names:
            raise InvalidRequest(f"two of the {kind} are named {brief(name)}")
        names.add(name)
        json_fields.check_text(size := size + len(name), "the tensors' names")
        options = select(field(entry, "parameters", dict, {}), _TENSOR_OPTIONS)
        if options.get("shared_memory_region"):
            raise InvalidRequest(
                f"{brief(name)} asks for shared_memory_region, which is not supported"
            )
        yield name, entry, options


def _parse_inputs(request: dict[str, Any]) -> tuple[list[_Input], int]:
    """Also returns how many BYTES elements they have."""
    inputs, strings = list[_Input](), 0
    for name, entry, options in _entries(request, "inputs", ...):
        try:
            dtype = datatypes.dtype_named(field(entry, "datatype", str, ...))
            shape = raw_tensors.check_shape(json_fields.items(field(entry, "shape", list, ...)))
            strings += math.prod(shape) if dtype.kind == "O" else 0
            if strings > raw_tensors.MAX_STRINGS:
                raise HttpError(413, f"a request may have {raw_tensors.MAX_STRINGS} BYTES elements")
            if (data := field(options, "binary_data_size", int, None)) is None:
                data = tensors.from_json(field(entry, "data", list, ...), dtype, shape)
            elif data < 0 or "data" in entry:
                raise InvalidRequest("it must have data, or else a binary_data_size of 0 or more")
        except InvalidRequest as error:
            raise InvalidRequest(f"input {brief(name)}: {error}") from None
        inputs.append((name, dtype, shape, data))
    return inputs, strings

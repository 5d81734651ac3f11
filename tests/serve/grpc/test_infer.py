"""`ModelInfer`: tensors, parameters, the cache that it shares with HTTP, and errors."""

import asyncio

import grpc
import ml_dtypes
import numpy as np
import pytest
import serving
import tritonclient.grpc.aio
import tritonclient.http
from grpc_serving import as_inputs, was_cached
from tritonclient.grpc import InferRequestedOutput, InferResult
from tritonclient.grpc.service_pb2 import ModelInferRequest, ModelInferResponse
from tritonclient.utils import InferenceServerException, np_to_triton_dtype
from waiting import DEADLINE

INFER = "/inference.GRPCInferenceService/ModelInfer"
TYPED = [
    ("bool_contents", np.array([True, False])),
    ("int_contents", np.int8([-128, 127])),
    ("int_contents", np.int16([-(2**15), 1])),
    ("int_contents", np.arange(-9000, 9000, dtype=np.int32).reshape(2, -1)),
    ("int64_contents", np.int64([-(2**63), 2**63 - 1])),
    ("uint_contents", np.uint8([0, 255])),
    ("uint_contents", np.uint16([[2**16 - 1]])),
    ("uint_contents", np.uint32([2**32 - 1])),
    ("uint64_contents", np.uint64([2**64 - 1])),
    ("fp32_contents", np.float32([0.1, -0.0, np.inf])),
    ("fp32_contents", np.zeros((0, 3), np.float32)),
    ("fp64_contents", np.float64([0.1, 1e300])),
    ("fp64_contents", np.arange(3000) / 7),
    ("fp32_contents", np.arange(4097, dtype=np.float32)),
    ("bytes_contents", np.array([b"a", b"long" * 9000, b"z"], object)),
    ("bytes_contents", np.array([b"a\0", b"", b"\xff"], object)),
    ("bytes_contents", np.array([b"%d" % n for n in range(3000)], object)),
]


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize(("field", "x"), TYPED)
def test_raw_contents_typed_contents_and_http_share_an_entry(server, client, stub, field, x):
    first = client.infer("echo", as_inputs(x=x))
    tensor = {"name": "x", "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
    tensor["contents"] = {field: x.ravel().tolist()}
    typed = InferResult(stub.ModelInfer(ModelInferRequest(model_name="echo", inputs=[tensor])))
    assert (was_cached(first), was_cached(typed)) == (False, True)
    assert_same(first.as_numpy("x"), x)
    assert_same(typed.as_numpy("x"), x)
    over_http = server.client().infer("echo", serving.as_inputs({"x": x}))
    assert over_http.get_response()["parameters"]["cached"] is True


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_several_tensors_keep_their_names_and_bytes(client, compression):
    arrays = {
        "half": np.float16([1.5, -2]),
        "large": np.arange(150_000, dtype=np.float32).reshape(3, -1),
        "empty": np.zeros(0, np.int8),
        "brain": np.array([1.5, -2], ml_dtypes.bfloat16),
    }
    result = client.infer("echo", as_inputs(**arrays), compression_algorithm=compression)
    for name, array in arrays.items():
        assert_same(result.as_numpy(name), array)


def test_parameters_and_outputs_are_keyed_as_over_http(server, client, x):
    parameters = {"k": 3, "rate": 0.5, "mode": "é", "on": True}
    wanted = [tritonclient.http.InferRequestedOutput("y")]
    inputs = serving.as_inputs({"x": x})
    server.client().infer("double", inputs, outputs=wanted, parameters=parameters)
    options = {"outputs": [InferRequestedOutput("y")], "priority": 1, "timeout": 10**9}
    same = client.infer("double", as_inputs(x=x), request_id="7", parameters=parameters, **options)
    other = client.infer("double", as_inputs(x=x), parameters=parameters | {"k": 5}, **options)
    assert (was_cached(same), same.get_response().id, was_cached(other)) == (True, "7", False)
    assert_same(same.as_numpy("y"), 6 * x)
    assert_same(other.as_numpy("y"), 10 * x)


def test_no_cache_runs_the_model(client, x):
    client.infer("double", as_inputs(x=x))
    assert not was_cached(
        client.infer("double", as_inputs(x=x), headers={"cache-control": "no-cache"})
    )


@pytest.mark.parametrize(("asked", "version"), [("", 2), ("1", 1)])
def test_a_response_names_its_version(client, x, asked, version):
    result = client.infer("versions", as_inputs(x=x), model_version=asked)
    response = result.get_response()
    assert (response.model_name, response.model_version) == ("versions", str(version))
    assert_same(result.as_numpy("y"), 10 * version * x)


@pytest.mark.parametrize("width", [3, 3000])
def test_classification_gives_values_indices_and_labels(client, width):
    x = np.pad(np.float32([[1, 5, 3]]), ((0, 0), (0, width - 3)))
    result = client.infer("pets", as_inputs(x=x), outputs=[InferRequestedOutput("y", 2)])
    assert result.as_numpy("y").tolist() == [[b"5.000000:1:bee", b"3.000000:2:cat"]]


def test_the_asyncio_client_infers_and_streams(server, x):
    async def requests():
        for k in (2, 3):
            yield {"model_name": "double", "inputs": as_inputs(x=k * x)}

    async def ask():
        async with tritonclient.grpc.aio.InferenceServerClient(server.grpc_address) as client:
            assert await client.is_model_ready("double")
            results = [await client.infer("double", as_inputs(x=x))]
            return results + [result async for result, _ in client.stream_infer(requests())]

    results = asyncio.run(asyncio.wait_for(ask(), DEADLINE))
    assert [r.as_numpy("y").tolist() for r in results] == [list(2 * k * x) for k in (1, 2, 3)]


def failure_of(call, *args, **options):
    with pytest.raises(InferenceServerException) as raised:
        call(*args, **options)
    return raised.value.status().removeprefix("StatusCode."), raised.value.message()


@pytest.mark.parametrize(
    ("model", "options", "status", "cause"),
    [
        ("absent", {}, "NOT_FOUND", "absent"),
        ("double", {"model_version": "9"}, "NOT_FOUND", "9"),
        ("pets", {}, "INVALID_ARGUMENT", "shape"),
        ("double", {"sequence_id": 3}, "INVALID_ARGUMENT", "sequence_id"),
        ("double", {"outputs": [InferRequestedOutput("z")]}, "INVALID_ARGUMENT", "'z'"),
        ("double", {"parameters": {"fail": "no luck"}}, "INTERNAL", "no luck"),
        ("double", {"parameters": {"fail": "🙂" * 5000 + "end"}}, "INTERNAL", "🙂end"),
        *(
            ("coded", {"parameters": {"code": code}}, status, "no luck")
            for code, status in {
                "UNKNOWN": "UNKNOWN",
                "NOT_FOUND": "NOT_FOUND",
                "INVALID_ARG": "INVALID_ARGUMENT",
                "UNAVAILABLE": "UNAVAILABLE",
                "UNSUPPORTED": "UNIMPLEMENTED",
                "ALREADY_EXISTS": "ALREADY_EXISTS",
                "CANCELLED": "CANCELLED",
            }.items()
        ),
    ],
)
def test_an_error_has_tritons_status_and_names_its_cause(client, x, model, options, status, cause):
    found, message = failure_of(client.infer, model, as_inputs(x=x), **options)
    assert (found, cause in message) == (status, True), message


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_a_message_past_the_limit_is_refused(client, compression):
    inputs = as_inputs(x=np.zeros(2**20, np.uint8))
    status, message = failure_of(client.infer, "echo", inputs, compression_algorithm=compression)
    assert (status, str(2**20) in message) == ("RESOURCE_EXHAUSTED", True), message


def request(raw=(b"\0" * 4,), copies=1, more=(), **tensor):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1]} | tensor] * copies
    message = ModelInferRequest(model_name="echo", inputs=inputs, raw_input_contents=raw)
    message.MergeFrom(ModelInferRequest(**dict(more)))
    return message.SerializeToString()


BAD_REQUESTS = {
    "needs 4 bytes, but it has 3": request([b"abc"]),
    "1 inputs, but 2 raw_input_contents": request([b"", b""]),
    "two of the inputs": request([b"abcd"] * 2, copies=2),
    "may have 4096 inputs": request([], copies=4097),
    "16384 fields": request([b""] * 20_000),
    "none negative": request(shape=[-1]),
    "up to 32": request(shape=[1] * 33),
    "'FP8' is none of": request(datatype="FP8"),
    "0 or 1": request([b"\2"], datatype="BOOL"),
    "are not 1 strings": request([b"\5\0\0\0a"], datatype="BYTES"),
    "BYTES elements": request(datatype="BYTES", shape=[2**40]),
    "it has contents": request(contents={"fp32_contents": [1]}),
    "fp32_contents has 0": request([], shape=[2**40]),
    "fp32_contents has more": request([], contents={"fp32_contents": [1, 2]}),
    "not in fp64_contents": request([], contents={"fp64_contents": [1]}),
    "FP16 must be sent in raw": request([], datatype="FP16"),
    "-128 to 127": request([], datatype="INT8", contents={"int_contents": [128]}),
    "shared_memory_region": request(parameters={"shared_memory_region": {"string_param": "r"}}),
    "'k' has no value": request(more={"parameters": {"k": {}}}),
    "priority must be": request(more={"parameters": {"priority": {"int64_param": -1}}}),
    "not valid protobuf": request()[:-1],
    "is not valid protobuf": b"\xff" * 11,
    "not a valid ModelInferRequest": b"\x0a\x01\xff",
}


@pytest.mark.parametrize("cause", BAD_REQUESTS)
def test_a_bad_request_is_refused_with_its_cause(server, cause):
    with pytest.raises(grpc.RpcError) as raised:
        server.channel().unary_unary(INFER)(BAD_REQUESTS[cause], timeout=DEADLINE)
    assert raised.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert cause in raised.value.details()


def test_fields_may_come_in_any_order_and_unknown_ones_are_skipped(server):
    unknown = b"\xa0\x06\x80\x01" + b"\xa1\x06" + b"\x3a" * 8 + b"\xa5\x06" + b"\x3a" * 4
    raw = ModelInferRequest(raw_input_contents=[b"1234"]).SerializeToString()
    data = server.channel().unary_unary(INFER)(raw + unknown + request([]), timeout=DEADLINE)
    assert ModelInferResponse.FromString(data).raw_output_contents == [b"1234"]

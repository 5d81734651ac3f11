"""Inference over HTTP: datatypes, encodings, the cache and the queue."""

import gzip
import json

import ml_dtypes
import numpy as np
import pytest
from serving import as_inputs
from tritonclient.http import InferRequestedOutput, InferResult
from tritonclient.utils import InferenceServerException
from waiting import eventually

INFER = "/v2/models/double/infer"
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
FLOATS = ["float16", "float32", "float64"]
SAMPLES = {
    "bool": np.array([[True, False], [False, True]]),
    **{t: np.array([[np.iinfo(t).min, np.iinfo(t).max], [0, 1]], t) for t in INTEGERS},
    **{t: np.array([[np.finfo(t).max, np.finfo(t).tiny], [-0.0, 0.1]], t) for t in FLOATS},
    "not finite": np.array([np.inf, -np.inf, np.nan], np.float32),
    "bytes": np.array([[b"", b"ends in NUL\0"], ["é\n漢".encode(), b'"[{']], object),
    "scalar": np.array(7, np.int32),
    "empty": np.zeros((2, 0, 3), np.float32),
}


def was_cached(result):
    return result.get_response()["parameters"]["cached"]


@pytest.mark.parametrize("kind", SAMPLES)
@pytest.mark.parametrize("binary_in", [True, False])
def test_every_datatype_comes_back_as_it_went(client, assert_same, kind, binary_in):
    inputs = as_inputs({"x": SAMPLES[kind]}, binary=binary_in)
    for binary_out in (True, False):  # the second is a hit
        result = client.infer("echo", inputs, outputs=[InferRequestedOutput("x", binary_out)])
        assert ("data" in result.get_output("x")) is not binary_out
        found = result.as_numpy("x")
        if kind == "bytes" and not binary_out:
            found = np.vectorize(str.encode, [object])(found)
        assert_same(found, SAMPLES[kind])


def test_bf16_keeps_every_bit_pattern(client, assert_same):
    every = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16)
    for _ in range(2):
        assert_same(client.infer("echo", as_inputs({"x": every})).as_numpy("x"), every)


def test_json_data_may_be_nested_and_may_be_bf16(server):
    tensor = {"name": "x", "datatype": "BF16", "shape": [2, 2], "data": [[1, -2.5], [0.5, 256]]}
    reply = server.ask("/v2/models/echo/infer", {"inputs": [tensor]})
    assert reply.json()["outputs"] == [tensor | {"data": [1, -2.5, 0.5, 256]}]


def test_bytes_that_are_not_text_travel_only_as_binary(client):
    inputs = as_inputs({"x": np.array([b"\xff\0\xfe"], object)})
    assert client.infer("echo", inputs).as_numpy("x").tolist() == [b"\xff\0\xfe"]
    with pytest.raises(InferenceServerException, match=r"\[400\].*not UTF-8"):
        client.infer("echo", inputs, outputs=[InferRequestedOutput("x", binary_data=False)])


def test_binary_and_json_tensors_mix_in_one_request(client, assert_same):
    arrays = {"a": np.arange(3, dtype=np.int8), "b": SAMPLES["bool"], "c": SAMPLES["float64"]}
    inputs = [as_inputs({name: x}, binary=name != "b")[0] for name, x in arrays.items()]
    outputs = [InferRequestedOutput(name, binary_data=name != "c") for name in "cba"]
    result = client.infer("echo", inputs, outputs=outputs)
    assert_same({name: result.as_numpy(name) for name in arrays}, arrays)


@pytest.mark.parametrize("binary", [True, False])
def test_large_tensors_and_many_strings(client, assert_same, binary):
    arrays = {"n": np.arange(50_000), "s": np.array([b"%d" % n for n in range(5000)], object)}
    result = client.infer("echo", as_inputs(arrays, binary=binary))
    assert_same({name: result.as_numpy(name) for name in arrays}, arrays)


@pytest.mark.parametrize("coding", ["gzip", "deflate"])
@pytest.mark.parametrize("binary", [True, False])
def test_bodies_may_be_compressed(client, coding, binary):
    x = np.arange(40_000, dtype=np.float32)
    result = client.infer(
        "double",
        as_inputs({"x": x}, binary=binary),
        outputs=[InferRequestedOutput("y", binary)],
        request_compression_algorithm=coding,
        response_compression_algorithm=coding,
    )
    assert np.array_equal(result.as_numpy("y"), 2 * x)


def test_a_response_is_compressed_only_as_the_client_allows(server, as_json, x):
    def ask(accepted):
        return server.ask(INFER, as_json(x), {"Accept-Encoding": accepted})

    assert ask("br, gzip;q=0").headers["content-encoding"] is None
    reply = ask("deflate;q=0, gzip;q=0.5")
    assert reply.headers["content-encoding"] == "gzip"
    assert json.loads(gzip.decompress(reply.body))["outputs"][0]["data"] == (2 * x).tolist()


@pytest.mark.parametrize(
    ("name", "body", "expected"),
    [
        ("pair", np.arange(6, dtype=np.int16).tobytes(), [[[0, 1, 2], [3, 4, 5]]]),
        ("text", b"\xff\xd8 a photo", [b"\xff\xd8 a photo"]),
    ],
)
def test_a_body_with_no_json_is_one_row_of_the_only_input(server, name, body, expected):
    header = "Inference-Header-Content-Length"
    reply = server.ask(f"/v2/models/{name}/infer", body, {header: "0"})
    result = InferResult.from_response_body(reply.body, header_length=reply.headers[header])
    assert result.as_numpy("x").tolist() == expected


@pytest.mark.parametrize(
    ("name", "version", "scale", "served"),
    [
        ("versions", "", 20, "2"),
        ("versions", "1", 10, "1"),
        ("chain", "", 6, "1"),
        ('odd "name" é', "", 5, "1"),
    ],
)
def test_a_response_names_its_model_version_and_request(client, x, name, version, scale, served):
    for request_id in ("first", "a\r\nb: c"):
        result = client.infer(name, as_inputs({"x": x}), version, request_id=request_id)
        assert np.array_equal(result.as_numpy("y"), scale * x)
        found = result.get_response()
        assert (found["model_name"], found["model_version"]) == (name, served)
        assert found["id"] == request_id


def test_only_the_requested_outputs_are_sent(client, x):
    inputs = as_inputs({"a": x, "b": x + 1})
    client.infer("echo", inputs)
    result = client.infer("echo", inputs, outputs=[InferRequestedOutput("b")])
    assert [output["name"] for output in result.get_response()["outputs"]] == ["b"]


@pytest.mark.parametrize(("name", "hits"), [("double", True), ("chain", True), ("uncached", False)])
def test_a_response_says_whether_it_came_from_the_cache(server, as_json, x, name, hits):
    replies = [server.ask(f"/v2/models/{name}/infer", as_json(x)) for _ in range(2)]
    assert [reply.json()["parameters"]["cached"] for reply in replies] == [False, hits]
    assert [reply.headers["cache-status"] == "servecore; hit" for reply in replies] == [False, hits]


def test_how_a_request_travels_is_no_part_of_its_key(client, x):
    client.infer("double", as_inputs({"x": x}))
    again = as_inputs({"x": x}, binary=False)
    assert was_cached(client.infer("double", again, request_id="r", priority=3, timeout=10**9))


@pytest.mark.parametrize("directive", ["no-cache", "max-age=5, No-Cache"])
def test_no_cache_skips_the_lookup(server, client, x, directive):
    inputs = as_inputs({"x": x})
    client.infer("double", inputs)
    before = server.metrics()
    assert not was_cached(client.infer("double", inputs, headers={"Cache-Control": directive}))
    after, executions = server.metrics(), ("nv_inference_exec_count", "double", "1")
    assert after["nv_cache_num_lookups",] == before["nv_cache_num_lookups",]
    assert after[executions] == before[executions] + 1
    assert was_cached(client.infer("double", inputs))


def test_no_cache_counts_among_repeated_headers(server, as_json, x):
    server.ask(INFER, as_json(x))
    headers = {"Cache-Control": "no-cache", "cache-control": "no-transform"}
    assert not server.ask(INFER, as_json(x), headers).json()["parameters"]["cached"]


def test_the_same_bytes_in_another_shape_or_type_miss(client, assert_same, x):
    for form in (x.reshape(2, 4), x.reshape(4, 2), x.reshape(4, 2).view(np.int32)):
        assert_same(client.infer("echo", as_inputs({"x": form})).as_numpy("x"), form)


def test_another_parameter_misses(client, x):
    for k in (2, 5):
        result = client.infer("double", as_inputs({"x": x}), parameters={"k": k})
        assert np.array_equal(result.as_numpy("y"), 2 * k * x)


def test_identical_requests_at_once_share_one_execution(server, as_json, gate, x):
    before = server.metrics()["nv_cache_num_lookups",]
    waiting = [server.connect().begin(INFER, as_json(x, **gate.parameters)) for _ in range(4)]
    eventually(lambda: server.metrics()["nv_cache_num_lookups",] >= before + 4)
    gate.open()
    assert [one.reply().json()["outputs"][0]["data"] for one in waiting] == [list(2 * x)] * 4
    assert gate.arrivals() == 1


def test_a_full_queue_answers_503_while_hits_and_other_models_carry_on(
    server, client, as_json, gate, x
):
    server.ask(INFER, as_json(x))
    before = server.metrics()["nv_cache_num_lookups",]
    waiting = [server.connect().begin(INFER, as_json([n], **gate.parameters)) for n in range(4)]
    eventually(lambda: server.metrics()["nv_cache_num_lookups",] >= before + 4)
    gate.wait_until_reached()

    with pytest.raises(InferenceServerException, match=r"\[503\].*4 requests waiting"):
        client.infer("double", as_inputs({"x": x + 1}))
    assert was_cached(client.infer("double", as_inputs({"x": x})))
    assert np.array_equal(client.infer("uncached", as_inputs({"x": x})).as_numpy("y"), 3 * x)
    assert client.is_server_live()

    gate.open()
    assert [one.reply().json()["outputs"][0]["data"] for one in waiting] == [[0], [2], [4], [6]]
    assert server.ask(INFER, as_json(x + 1)).status == 200


def test_a_models_error_is_a_500_that_forges_no_line_of_the_log(server, client, x):
    with pytest.raises(InferenceServerException, match=r"\[500\].*out of luck"):
        client.infer("double", as_inputs({"x": x}), parameters={"fail": "out of luck\nforged"})
    assert "out of luck" in server.stderr and "\nforged" not in server.stderr

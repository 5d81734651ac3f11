"""Requests and responses are checked against the model's config."""

import numpy as np
import pytest
import torch

import servecore as sc

X = np.ones(2, np.float32)
IMAGES = """
max_batch_size: 4
input { name: "pixels" data_type: TYPE_FP32 dims: [3, -1] }
input { name: "labels" data_type: TYPE_INT64 dims: 1 optional: true }
output { name: "y" data_type: TYPE_FP32 dims: 2 }
"""
TWO_OUTPUTS = 'output { name: "z" data_type: TYPE_FP32 dims: -1 }'


def pixels(*shape, dtype=np.float32):
    return {"pixels": np.zeros(shape, dtype)}


def echoing(data_type, shape="dims: -1"):
    return "\n".join(
        f'{side} {{ name: "{name}" data_type: {data_type} {shape} }}'
        for side, name in [("input", "x"), ("output", "y")]
    )


@pytest.fixture
def images(serve_spied, spy):
    spy.respond = lambda inputs: {"y": np.zeros((len(inputs["pixels"]), 2), np.float32)}
    return serve_spied(signature=IMAGES)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (4, 9), (2, 0)])
def test_request_that_fits_is_answered(images, spy, rows, width):
    assert images.infer("m", pixels(rows, 3, width))["y"].shape == (rows, 2)
    assert list(spy.requests[0].inputs) == ["pixels"]


def test_optional_input_reaches_the_model_if_given(images, spy):
    images.infer("m", pixels(1, 3, 1) | {"labels": np.array([[7]])})
    assert spy.requests[0].inputs["labels"].tolist() == [[7]]


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        pytest.param({}, ["pixels"], id="missing"),
        pytest.param(pixels(1, 3, 1) | {"stray": X}, ["stray", "pixels"], id="unknown"),
        pytest.param(pixels(1, 3, 1, dtype=np.float64), ["pixels", "32", "64"], id="dtype"),
        pytest.param(pixels(1, 3, 1, dtype=">f4"), ["pixels", "32"], id="byte-order"),
        pytest.param(pixels(1, 7, 1), ["pixels", "3", "7"], id="dimension"),
        pytest.param(pixels(3, 1), ["pixels", "3"], id="no-batch-axis"),
        pytest.param(pixels(5, 3, 1), ["pixels", "4", "5"], id="batch-too-large"),
        pytest.param(pixels(0, 3, 1), ["pixels"], id="empty-batch"),
        pytest.param(pixels(2, 3, 1) | {"labels": np.array([[7]])}, ["labels"], id="uneven-batch"),
        pytest.param({"pixels": object()}, ["pixels", "object"], id="not-a-tensor"),
        pytest.param(X, ["ndarray"], id="not-a-mapping"),
    ],
)
def test_bad_request_names_the_tensor_and_what_was_expected(images, spy, inputs, words):
    with pytest.raises(sc.InvalidRequest) as raised:
        images.infer("m", inputs)
    assert [word for word in words if word not in str(raised.value)] == []
    assert (spy.requests, images.inflight()) == ([], {})


@pytest.mark.parametrize(
    ("data_type", "dtype"),
    [
        ("TYPE_BOOL", "bool"),
        ("TYPE_UINT8", "uint8"),
        ("TYPE_UINT64", "uint64"),
        ("TYPE_INT16", "int16"),
        ("TYPE_INT64", "longlong"),
        ("TYPE_FP16", "float16"),
        ("TYPE_FP64", "float64"),
    ],
)
def test_data_types_are_numpys(serve_spied, data_type, dtype):
    x = np.array([0, 1, 0, 1], dtype)[::-2]
    y = serve_spied(signature=echoing(data_type)).infer("m", {"x": x})["y"]
    np.testing.assert_array_equal(y, x, strict=True)


@pytest.mark.parametrize(
    "x",
    [
        np.array(["gare", "où"]),
        np.array(["gare", "où"], object),
        np.array([b"gare", b"o\xc3\xb9"]),
        np.array([b"gare", "où"], object),
    ],
    ids=["unicode", "objects", "bytes", "mixed"],
)
def test_strings_reach_the_backend_as_bytes(serve_spied, spy, assert_same, x):
    before = x.copy()
    serve_spied(signature=echoing("TYPE_STRING")).infer("m", {"x": x})
    assert_same(spy.requests[0].inputs["x"], np.array([b"gare", b"o\xc3\xb9"], object))
    assert_same(x, before)


@pytest.mark.parametrize("x", [np.array([b"a", 1], object), X], ids=["objects", "floats"])
def test_numbers_are_not_strings(serve_spied, x):
    with pytest.raises(sc.InvalidRequest, match=r"\bx\b"):
        serve_spied(signature=echoing("TYPE_STRING")).infer("m", {"x": x})


@pytest.mark.parametrize("requires_grad", [False, True])
def test_cpu_torch_tensor_is_converted(serve_spied, spy, assert_same, requires_grad):
    serve_spied().infer("m", {"x": torch.ones(2, requires_grad=requires_grad)})
    assert_same(spy.requests[0].inputs["x"], X)


@pytest.mark.parametrize(
    ("batch", "shape", "outside", "inside"),
    [
        (0, "dims: 6 reshape { shape: [2, 3] }", (6,), (2, 3)),
        (8, "dims: 6 reshape { shape: [3, 2] }", (4, 6), (4, 3, 2)),
        (8, "dims: 1 reshape {}", (5, 1), (5,)),
        (0, "dims: [-1, 4] reshape { shape: [-1, 2, 2] }", (3, 4), (3, 2, 2)),
    ],
)
def test_reshape_applies_on_the_way_in_and_out(serve_spied, spy, batch, shape, outside, inside):
    repo = serve_spied(f"max_batch_size: {batch}", signature=echoing("TYPE_FP32", shape))
    x = np.arange(np.prod(outside), dtype=np.float32).reshape(outside)
    np.testing.assert_array_equal(repo.infer("m", {"x": x})["y"], x, strict=True)
    assert spy.requests[0].inputs["x"].shape == inside


@pytest.mark.parametrize(("outputs", "returned"), [(None, ["y", "z"]), (["z"], ["z"])])
def test_only_requested_outputs_are_returned(serve_spied, spy, outputs, returned):
    spy.respond = lambda inputs: {"y": X + 1, "z": X + 2}
    result = serve_spied(TWO_OUTPUTS).infer("m", {"x": X}, outputs=outputs)
    assert isinstance(result, dict)
    assert list(result) == spy.requests[0].outputs == returned
    assert result["z"].tolist() == [3, 3]


def test_unknown_output_is_named(serve_spied):
    with pytest.raises(sc.InvalidRequest, match="logits"):
        serve_spied().infer("m", {"x": X}, outputs=["logits"])


def test_parameters_reach_the_backend(serve_spied, spy, assert_same):
    parameters = {"beams": 3, "greedy": True, "heat": 0.5, "language": "fr"}
    serve_spied().infer("m", {"x": X}, parameters=parameters)
    assert_same(spy.requests[0].parameters, parameters)


@pytest.mark.parametrize("parameters", [{"stops": ["a"]}, {"stops": None}, {b"stops": 1}])
def test_parameter_of_another_type_is_named(serve_spied, parameters):
    with pytest.raises(sc.InvalidRequest, match="stops"):
        serve_spied().infer("m", {"x": X}, parameters=parameters)


@pytest.mark.parametrize(
    "answer",
    [
        pytest.param({}, id="missing"),
        pytest.param({"y": np.zeros((1, 2))}, id="dtype"),
        pytest.param({"y": np.zeros((1, 3), np.float32)}, id="dimension"),
        pytest.param({"y": np.zeros((2, 2), np.float32)}, id="rows"),
        pytest.param({"y": None}, id="not-a-tensor"),
    ],
)
def test_output_that_breaks_the_config_is_the_models_fault(images, spy, answer):
    spy.respond = lambda inputs: answer
    with pytest.raises(sc.InferenceError, match=r"\by\b"):
        images.infer("m", pixels(1, 3, 1))


def test_exception_in_the_model_fails_one_request(folder, probe, ask):
    folder.add("m")
    repo = folder.open()
    probe.fail("infer m/1", "overheated")
    with pytest.raises(sc.InferenceError, match="overheated"):
        ask(repo)
    assert repo.inflight() == {}
    assert ask(repo).scale == 1


def test_onnx_model_without_a_config_checks_requests(folder):
    folder.add("m", kind="onnx")
    with pytest.raises(sc.InvalidRequest, match=r"\bx\b.*32"):
        folder.open().infer("m", {"x": np.ones(2, np.int8)})


def test_string_output_must_hold_strings(serve_spied, spy):
    spy.respond = lambda inputs: {"y": np.array([b"a", None], object)}
    with pytest.raises(sc.InferenceError, match=r"\by\b"):
        serve_spied(signature=echoing("TYPE_STRING")).infer("m", {"x": np.array(["a"])})


def test_answer_that_is_not_a_dict_is_the_models_fault(serve_spied, spy, ask):
    spy.respond = lambda inputs: None
    with pytest.raises(sc.InferenceError):
        ask(serve_spied())


@pytest.mark.parametrize(
    ("signature", "order"), [(IMAGES, "pl"), ("", "lp")], ids=["config", "none"]
)
def test_model_cannot_see_the_order_of_a_requests_inputs(serve_spied, spy, signature, order):
    spy.respond = lambda inputs: {"y": np.zeros((1, 2), np.float32)}
    repo, inputs = serve_spied(signature=signature), pixels(1, 3, 1) | {"labels": np.array([[7]])}
    for request in inputs, dict(reversed(inputs.items())):
        repo.infer("m", request)
        assert "".join(name[0] for name in spy.requests[-1].inputs) == order


UNREADABLE = {
    "float8": lambda: torch.ones(2).to(torch.float8_e4m3fn),
    "sparse": lambda: torch.ones(2).to_sparse(),
    "nested": lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged),
    "meta": lambda: torch.ones(2, device="meta"),
    "big-endian": lambda: np.ones(2, ">f4"),
}


@pytest.mark.parametrize("signature", [echoing("TYPE_FP32"), ""], ids=["config", "none"])
@pytest.mark.parametrize("make", UNREADABLE.values(), ids=UNREADABLE)
def test_tensor_that_no_backend_can_read_is_named(serve_spied, cache, signature, make):
    repo = serve_spied("response_cache { enable: true }", signature=signature, cache=cache)
    with pytest.raises(sc.InvalidRequest, match="input 'x'"):
        repo.infer("m", {"x": make()})

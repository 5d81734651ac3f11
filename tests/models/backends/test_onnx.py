"""The onnxruntime backend, on real graphs."""

import os

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto, helper, numpy_helper

import servecore as sc
from servecore.models.backends.onnx import OnnxBackend

FLOAT = TensorProto.FLOAT
value = helper.make_tensor_value_info


def model(nodes, inputs, outputs, **weights):
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 18), helper.make_opsetid("ai.onnx.ml", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9)


def unary(shape, op="Neg", kind=FLOAT):
    nodes = [helper.make_node(op, ["x"], ["y"])]
    return model(nodes, [value("x", kind, shape)], [value("y", kind, shape)]).SerializeToString()


def sum_and_difference(**weights):
    nodes = [helper.make_node(op, ["a", "b"], [out]) for op, out in (("Add", "s"), ("Sub", "d"))]
    a, b, s, d = (value(name, FLOAT, ["n", 2]) for name in "absd")
    return model(nodes, [a, b], [s, d], **weights).SerializeToString()


def tripling():
    ports = [[value(name, FLOAT, [512])] for name in "xy"]
    return model([helper.make_node("Mul", ["x", "w"], ["y"])], *ports, w=floats([3] * 512))


def files(graph):
    return {"1/model.onnx": graph}


def floats(values):
    return np.array(values, np.float32)


def test_a_graph_needs_no_config(models):
    infer = models.load(files(sum_and_difference()))
    result = infer(a=floats([[5, 7]]), b=floats([[1, 2]]))
    assert {name: array.tolist() for name, array in result.items()} == {
        "s": [[6, 9]],
        "d": [[4, 5]],
    }
    with pytest.raises(sc.InvalidRequest, match=r"'a'.*\[-1, 2\]"):
        infer(a=floats([[5, 7, 9]]), b=floats([[1, 2]]))


@pytest.mark.parametrize(
    ("shape", "batch", "expected"),
    [
        (["n", 3], 0, {"dims": ["-1", "3"]}),
        (["n", 3, None], 8, {"dims": ["3", "-1"]}),
        (["n"], 8, {"dims": ["1"], "reshape": {}}),
        ([], 0, {}),
    ],
)
def test_the_config_is_completed_from_the_graph(models, shape, batch, expected):
    config = {"max_batch_size": batch} if batch else {}
    assert OnnxBackend(models.spec("model.onnx", unary(shape), config=dict(config))).config == {
        **config,
        "input": [{"name": "x", "data_type": "TYPE_FP32", **expected}],
        "output": [{"name": "y", "data_type": "TYPE_FP32", **expected}],
    }


def test_one_number_a_row_is_sent_as_a_column(models):
    infer = models.load(files(unary(["n"])), "max_batch_size: 4")
    assert infer(x=floats([[1], [2]]))["y"].tolist() == [[-1], [-2]]


def test_a_scalar_takes_only_a_scalar(models):
    infer = models.load(files(unary([])))
    assert infer(x=floats(3))["y"].tolist() == -3
    with pytest.raises(sc.InvalidRequest, match="'x'"):
        infer(x=floats([3]))


def test_an_unknown_rank_takes_any_shape_but_still_checks_names_and_types(models):
    infer = models.load(files(unary(None)))
    for x in (3, [3], [[3, 4]]):
        assert infer(x=floats(x))["y"].tolist() == (-floats(x)).tolist()
    for inputs, cause in [
        ({}, "'x' is missing"),
        ({"z": floats(1)}, "unknown input 'z'"),
        ({"x": np.ones(1)}, "'x' is float64; expected TYPE_FP32"),
    ]:
        with pytest.raises(sc.InvalidRequest, match=cause):
            infer(**inputs)
    with pytest.raises(sc.InvalidRequest, match="unknown output 'z'"):
        models.repo.infer("m", {"x": floats(1)}, outputs=["z"])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ('input { name: "z" data_type: TYPE_FP32 dims: [-1, 2] }', "input 'z'"),
        ('output { name: "z" data_type: TYPE_FP32 dims: [-1, 2] }', "output 'z'"),
        ('input { name: "a" data_type: TYPE_FP32 dims: [-1, 2] }', "needs input 'b'"),
        ('output { name: "s" data_type: TYPE_INT32 dims: [-1, 2] }', "'s' is TYPE_INT32"),
        ('output { name: "s" data_type: TYPE_FP32 dims: [-1, 3] }', "'s' has shape [-1, 3]"),
        ('output { name: "s" data_type: TYPE_FP32 dims: [2] }', "'s' has shape [2]"),
        ('input { name: "a" data_type: TYPE_FP32 dims: [-1, -1] }', "'a' has shape [-1, -1]"),
    ],
)
def test_a_config_that_contradicts_the_graph_fails_by_name(models, config, cause):
    assert cause in models.load_error(files(sum_and_difference()), config)


def test_a_fixed_first_dimension_cannot_batch(models):
    assert "max_batch_size is 4, but input 'x'" in models.load_error(
        files(unary([2, 3])), "max_batch_size: 4"
    )


def test_a_reshape_is_what_must_match_the_graph(models):
    config = 'input { name: "x" data_type: TYPE_FP32 dims: 4 reshape { shape: [2, 2] } }'
    infer = models.load(files(unary([2, 2])), config)
    assert infer(x=floats([1, 2, 3, 4]))["y"].tolist() == [[-1, -2], [-3, -4]]


def test_an_initializer_may_be_an_optional_input(models):
    config = """
        input { name: "a" data_type: TYPE_FP32 dims: [-1, 2] }
        input { name: "b" data_type: TYPE_FP32 dims: [-1, 2] optional: true }
    """
    infer = models.load(files(sum_and_difference(b=floats([[10, 20]]))), config)
    assert infer(a=floats([[1, 1]]))["s"].tolist() == [[11, 21]]
    assert infer(a=floats([[1, 1]]), b=floats([[2, 2]]))["s"].tolist() == [[3, 3]]


def test_outputs_that_are_not_tensors_are_left_out(models):
    nodes = [helper.make_node(op, ["x"], [y]) for op, y in [("Neg", "y"), ("SplitToSequence", "q")]]
    outputs = [value("y", FLOAT, [2]), helper.make_tensor_sequence_value_info("q", FLOAT, None)]
    graph = model(nodes, [value("x", FLOAT, [2])], outputs).SerializeToString()
    assert list(models.load(files(graph))(x=floats([1, 2]))) == ["y"]
    assert "'q' is an unsupported seq" in models.load_error(
        {}, 'output { name: "q" data_type: TYPE_FP32 dims: 2 }'
    )


def test_strings_go_in_and_out_as_bytes(models):
    infer = models.load(files(unary(["n"], "Identity", TensorProto.STRING)))
    words = ["naïve".encode(), b"a\0b", b""]
    assert infer(x=np.array(words, object))["y"].tolist() == words
    with pytest.raises(sc.InvalidRequest, match="'x' must be UTF-8"):
        infer(x=np.array([b"\xff"], object))


def test_bfloat16_goes_in_and_out(models, assert_same):
    infer = models.load(files(unary(["n"], "Identity", TensorProto.BFLOAT16)))
    x = np.array([1.5, 0, -3e30, 0], ml_dtypes.bfloat16)[::2]
    assert_same(infer(x=x)["y"], x.copy())


def test_outputs_alias_neither_inputs_nor_weights(models):
    x, w = value("x", FLOAT, [1]), value("w", FLOAT, [1])
    infer = models.load(files(model([], [x], [x, w], w=floats([7])).SerializeToString()))
    given = floats([1])
    for array in infer(x=given).values():
        array[:] = 0
    assert (given.tolist(), infer(x=given)["w"].tolist()) == ([1], [7])


def test_a_folder_holds_external_weights_that_are_read_once(models):
    folder = models.root / "m/1/model.onnx"
    folder.mkdir(parents=True)
    assert "must hold a model.onnx" in models.load_error({})
    onnx.save(tripling(), folder / "model.onnx", save_as_external_data=True, location="weights")
    assert (folder / "weights").exists()
    infer = models.load({})
    assert infer(x=floats([2] * 512))["y"].tolist() == [6] * 512

    with open(folder / "weights", "r+b") as file:
        file.write(floats([5] * 512).tobytes())
    assert infer(x=floats([2] * 512))["y"].tolist() == [6] * 512
    assert models.load({})(x=floats([2] * 512))["y"].tolist() == [10] * 512

    (folder / "weights").unlink()
    assert "weights 'weights' are not a file" in models.load_error({})


def test_weights_that_cannot_be_copied_still_load_with_a_warning(models, monkeypatch, caplog):
    monkeypatch.delattr(
        onnxruntime.SessionOptions, "add_external_initializers_from_files_in_memory"
    )
    (models.root / "m/1").mkdir(parents=True)
    onnx.save(tripling(), models.root / "m/1/model.onnx", save_as_external_data=True)
    assert models.load({})(x=floats([2] * 512))["y"].tolist() == [6] * 512
    assert "keeps its weights mapped" in caplog.text


@pytest.mark.parametrize("content", [b"", bytes(64), b"\xff" * 64, unary([1])[:30]])
def test_a_damaged_file_fails_by_name(models, content):
    assert "model.onnx" in models.load_error(files(content))


def test_a_failed_run_names_the_cause(models):
    infer = models.load(files(sum_and_difference()))
    with pytest.raises((sc.InferenceError, sc.InvalidRequest), match="broadcast"):
        infer(a=np.ones((2, 2), np.float32), b=np.ones((3, 2), np.float32))


@pytest.fixture
def sessions(monkeypatch):
    """Every session that is made."""
    made = []

    class Recorded(onnxruntime.InferenceSession):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            made.append(self)

    monkeypatch.setattr(onnxruntime, "InferenceSession", Recorded)
    return made


def test_parameters_override_settings(models, sessions):
    settings = {"intra_op_thread_count": 2, "inter_op_thread_count": 2, "enable_mem_arena": False}
    models.options["backend_config"] = {"onnxruntime": settings}
    parameters = {
        "intra_op_thread_count": "3",
        "execution_mode": "1",
        "session.intra_op.allow_spinning": "0",
        "memory.enable_memory_arena_shrinkage": "",
    }
    config = "".join(
        f'parameters {{ key: "{key}" value {{ string_value: "{text}" }} }}'
        for key, text in parameters.items()
    )
    assert models.load(files(unary([1])), config)(x=floats([1]))["y"].tolist() == [-1]
    options = sessions[0].get_session_options()
    assert (options.intra_op_num_threads, options.inter_op_num_threads) == (3, 2)
    assert options.execution_mode == onnxruntime.ExecutionMode.ORT_PARALLEL
    assert not options.enable_cpu_mem_arena
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_the_graph_level_has_tritons_meaning(models, sessions):
    config = {"optimization": {"graph": {"level": 2}}}
    OnnxBackend(models.spec("model.onnx", unary([1]), config=config))
    level = sessions[0].get_session_options().graph_optimization_level
    assert level == onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL


@pytest.mark.skipif(os.cpu_count() == 1, reason="needs a core to leave out")
def test_the_default_thread_count_follows_the_host_policy(models, sessions):
    models.options["host_policies"] = {"cpu": {"cpu_cores": [min(os.sched_getaffinity(0))]}}
    models.load(files(unary([1])))
    assert sessions[0].get_session_options().intra_op_num_threads == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"threads": 2}, "no setting 'threads'"),
        ({"intra_op_thread_count": -1}, "'intra_op_thread_count' is '-1'"),
        ({"execution_mode": 2}, "'execution_mode' is '2'"),
        ({"enable_mem_arena": "maybe"}, "'enable_mem_arena' is 'maybe'"),
    ],
)
def test_a_bad_setting_fails_by_name(models, settings, cause):
    models.options["backend_config"] = {"onnxruntime": settings}
    assert cause in models.load_error(files(unary([1])))


@pytest.mark.skipif(OnnxBackend.prefers_gpu(), reason="needs ONNX Runtime without CUDA")
def test_a_gpu_instance_never_falls_back_to_the_cpu(models, monkeypatch):
    spec = models.spec("model.onnx", unary([1]), gpu=0)
    with pytest.raises(sc.Error, match="onnxruntime-gpu"):
        OnnxBackend(spec)
    # A build that lists CUDA but cannot start it warns, and carries on with the CPU.
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.warns(UserWarning, match="CUDA"), pytest.raises(sc.Error, match="start CUDA"):
        OnnxBackend(spec)


def test_importing_the_backends_imports_no_framework(run_python):
    script = """
        import sys
        from servecore.models.backends import onnx, python, pytorch
        print({"onnxruntime", "torch"} & set(sys.modules))
        sys.modules.update(onnxruntime=None, torch=None)
        for backend in (onnx.OnnxBackend, pytorch.PyTorchBackend):
            try:
                backend.prefers_gpu()
            except ModuleNotFoundError as error:
                print(str(error).partition("with: ")[2])
    """
    assert run_python(script).splitlines() == [
        "set()",
        'pip install "servecore[onnx]"',
        "pip install torch",
    ]

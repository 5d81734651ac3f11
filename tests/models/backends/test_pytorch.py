"""The pytorch backend, on real exported and scripted modules."""

import functools
import io
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from waiting import DEADLINE

import servecore as sc
from servecore.models.backends.pytorch import PyTorchBackend


class Subtract(torch.nn.Module):
    def forward(self, left, Right):
        return left - Right, left + Right


class Named(torch.nn.Module):
    def forward(self, inputs: dict[str, torch.Tensor]):
        return {"sum": inputs["a"] + inputs["B"], "difference": inputs["a"] - inputs["B"]}


class Leaky(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.tensor([7.0, 7.0]))

    def forward(self, x, y):
        return x.add_(1), y, self.weight


class Double(torch.nn.Module):
    def forward(self, x):
        return x * 2


class Keywords(torch.nn.Module):
    def forward(self, x, times: int, *, bias):
        return x * times + bias


class Defaults(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dropout = torch.nn.Dropout(1.0)

    def forward(self, x, bias: torch.Tensor | None = None):
        return self.dropout(x) if bias is None else x + bias


class Shout(torch.nn.Module):
    def forward(self, words: list[str]):
        return [word + "!" for word in words]


def scripted(module):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(module()), buffer)
    return {"1/model.pt": buffer.getvalue()}


def exported(module, *args, **kwargs):
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.export.save(torch.export.export(module(), args, kwargs), buffer)
    return {"1/model.pt2": buffer.getvalue()}


EXAMPLES = {
    Subtract: (torch.ones(2), torch.ones(2)),
    Named: ({"a": torch.ones(2), "B": torch.ones(2)},),
    Leaky: (torch.ones(2), torch.ones(2)),
    Double: (torch.ones(2, dtype=torch.bfloat16),),
}


@pytest.fixture(scope="module", params=["exported", "scripted"])
def saved(request):
    if request.param == "scripted":
        return functools.cache(scripted)
    return functools.cache(lambda module: exported(module, *EXAMPLES[module]))


def config(inputs, outputs, data_type="TYPE_FP32"):
    return "\n".join(
        f'{side} {{ name: "{name}" data_type: {data_type} dims: -1 }}'
        for side, names in (("input", inputs), ("output", outputs))
        for name in names.split()
    )


def pair(number):
    return np.full(2, number, np.float32)


def firsts(outputs):
    return {name: array[0] for name, array in outputs.items()}


@pytest.mark.parametrize(
    ("inputs", "left", "right"),
    [("Right left", "left", "Right"), ("B__1 A__0", "A__0", "B__1"), ("q p", "q", "p")],
    ids=["by name", "by index", "in order"],
)
def test_inputs_follow_tritons_conventions(models, saved, inputs, left, right):
    infer = models.load(saved(Subtract), config(inputs, "minus plus"))
    assert firsts(infer(**{right: pair(1), left: pair(5)})) == {"minus": 4, "plus": 6}


def test_outputs_may_be_picked_by_index(models, saved):
    infer = models.load(saved(Subtract), config("a b", "PLUS__1 MINUS__0"))
    assert firsts(infer(a=pair(5), b=pair(1))) == {"PLUS__1": 6, "MINUS__0": 4}


def test_asking_for_one_output_does_not_renumber_it(models, saved):
    models.load(saved(Subtract), config("a b", "minus plus"))
    result = models.repo.infer("m", {"a": pair(5), "b": pair(1)}, outputs=["plus"])
    assert firsts(result) == {"plus": 6}


def test_dicts_go_in_and_out_by_key(models, saved):
    infer = models.load(saved(Named), config("B a", "difference sum"))
    assert firsts(infer(a=pair(5), B=pair(1))) == {"difference": 4, "sum": 6}


def test_with_no_config_requests_use_forwards_names(models, saved):
    infer = models.load(saved(Subtract))
    assert firsts(infer(Right=pair(1), left=pair(5))) == {"OUTPUT__0": 4, "OUTPUT__1": 6}
    with pytest.raises(sc.InvalidRequest, match=r"unknown input 'a'.*\(left, Right\)"):
        infer(a=pair(5), b=pair(1))
    with pytest.raises(sc.InvalidRequest, match="'Right'"):
        infer(left=pair(5))
    with pytest.raises(sc.InvalidRequest, match="no output 'plus'"):
        models.repo.infer("m", {"left": pair(5), "Right": pair(1)}, outputs=["plus"])


@pytest.mark.parametrize(
    ("inputs", "cause"),
    [
        ("left", "argument 'Right'"),
        ("a b c", "input 'c' would be argument 2"),
        ("A__0 B__0", "'B__0' has the same index"),
    ],
)
def test_inputs_that_do_not_fit_forward_fail_the_load(models, saved, inputs, cause):
    assert cause in models.load_error(saved(Subtract), config(inputs, "y"))


def test_failures_in_forward_and_missing_outputs_are_the_models(models, saved):
    infer = models.load(saved(Subtract), config("a b", "Y__2"))
    with pytest.raises(sc.InferenceError, match="no output 'Y__2'"):
        infer(a=pair(5), b=pair(1))
    with pytest.raises(sc.InferenceError, match="size"):
        infer(a=pair(5), b=np.ones(3, np.float32))


def test_nothing_is_shared_with_the_caller(models, saved):
    infer = models.load(saved(Leaky), config("x y", "more same weight"))
    x, y = pair(1), pair(2)[::-1]
    x.flags.writeable = False
    for _ in range(2):
        result = infer(x=x, y=y)
        assert firsts(result) == {"more": 2, "same": 2, "weight": 7}
        for array in result.values():
            array[:] = 0
    assert (x.tolist(), y.tolist()) == ([1, 1], [2, 2])


def test_bfloat16_goes_in_and_out(models, saved, assert_same):
    infer = models.load(saved(Double), config("x", "y", "TYPE_BF16"))
    x = np.array([1.5, -(2.0**100)], ml_dtypes.bfloat16)
    assert_same(infer(x=x)["y"], np.array([3, -(2.0**101)], ml_dtypes.bfloat16))


def test_the_file_may_have_any_name(models, saved):
    (content,) = saved(Subtract).values()
    text = 'platform: "pytorch_libtorch" default_model_filename: "net.bin"'
    assert (
        models.load({"1/net.bin": content}, text)(left=pair(5), Right=pair(1))["OUTPUT__0"][0] == 4
    )


def test_models_load_in_parallel_and_leave_the_warning_filters_alone(models, saved):
    files = saved(Subtract)
    models.load(files)
    before = list(warnings.filters)
    for load in [models.start(files, name=f"m{number}") for number in range(8)]:
        load.result(DEADLINE)
    assert warnings.filters == before


def test_an_export_keeps_its_keywords_and_constants(models):
    infer = models.load(exported(Keywords, torch.ones(2), 3, bias=torch.ones(2)))
    assert firsts(infer(bias=pair(1), x=pair(5))) == {"OUTPUT__0": 16}


def test_a_script_runs_in_eval_mode_and_may_have_optional_inputs(models):
    optional = 'input { name: "bias" data_type: TYPE_FP32 dims: 2 optional: true }'
    infer = models.load(scripted(Defaults), config("x", "y") + optional)
    assert (infer(x=pair(5))["y"][0], infer(x=pair(5), bias=pair(1))["y"][0]) == (5, 6)


def test_a_script_takes_and_gives_lists_of_strings(models):
    infer = models.load(scripted(Shout), config("words", "loud", "TYPE_STRING"))
    assert infer(words=np.array(["é", "b"]))["loud"].tolist() == ["é!".encode(), b"b!"]


def test_a_state_dict_is_refused_with_the_reason(models):
    torch.save(Leaky().state_dict(), buffer := io.BytesIO())
    assert "torch.save has no program" in models.load_error({"1/model.pt": buffer.getvalue()})


def test_an_unknown_setting_fails_by_name(models):
    models.options["backend_config"] = {"pytorch": {"threads": 2}}
    assert "no setting 'threads'" in models.load_error(scripted(Double))


@pytest.mark.parametrize(("has_gpu", "location"), [(True, None), (False, "cpu")])
def test_kind_model_moves_a_script_only_if_there_is_no_gpu(models, monkeypatch, has_gpu, location):
    load, locations = torch.jit.load, []

    def noting_load(path, map_location):
        locations.append(map_location)
        return load(path, map_location)

    monkeypatch.setattr(torch.jit, "load", noting_load)
    monkeypatch.setattr(PyTorchBackend, "_may_keep_gpu", classmethod(lambda cls: has_gpu))
    ask = models.load(scripted(Double), "instance_group { kind: KIND_MODEL }")
    assert (ask(x=np.ones(1))["OUTPUT__0"].tolist(), locations) == ([2], [location])


def test_kind_model_gives_an_export_its_inputs_where_it_had_them(models, monkeypatch):
    """The device "meta" stands in for a GPU."""

    class Mixed(torch.nn.Module):
        def forward(self, near, Far):
            return near * 2, Far * 2

    file = io.BytesIO()
    torch.export.save(
        torch.export.export(Mixed(), (torch.ones(2), torch.ones(2, device="meta"))), file
    )
    monkeypatch.setattr(PyTorchBackend, "_may_keep_gpu", classmethod(lambda cls: True))
    monkeypatch.setattr(
        "servecore.models.backends.pytorch.from_torch", lambda y: np.array(y.is_meta)
    )
    ask = models.load({"1/model.pt2": file.getvalue()}, "instance_group { kind: KIND_MODEL }")
    outputs = ask(near=np.ones(2, np.float32), Far=np.ones(2, np.float32))
    assert [bool(is_meta) for is_meta in outputs.values()] == [False, True]


def test_a_gpu_instance_never_falls_back_to_the_cpu(models):
    spec = models.spec("model.pt", scripted(Double)["1/model.pt"], gpu=torch.cuda.device_count())
    with pytest.raises(sc.Error, match="is for GPU"):
        PyTorchBackend(spec)


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, "datetime64[s]", ">f4"], ids=str)
def test_dtype_that_pytorch_cannot_take_is_the_requests_fault(models, dtype):
    with pytest.raises(sc.InvalidRequest, match="input 'x' has dtype"):
        models.load(scripted(Double))(x=np.zeros(2, dtype))

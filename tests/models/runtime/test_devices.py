"""Device tensors in a repository, using a fake CuPy that is backed by host memory.

These tests check which tensor each backend receives, and on which stream. None uses a GPU.
"""

import asyncio
import contextlib
import io
import os
import sys
import threading
import types
import warnings

import numpy as np
import pytest

import servecore as sc
from servecore.models.backends.python.messages import Tensor, TritonModelException
from servecore.models.backends.pytorch import PyTorchBackend

RESHAPED = """
max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: 6 reshape { shape: [2, 3] } }
output { name: "y" data_type: TYPE_FP32 dims: [3, 2] reshape { shape: [2, 3] } }
"""
FORCE_CPU = 'parameters {{ key: "FORCE_CPU_ONLY_INPUT_TENSORS" value {{ string_value: "{}" }} }}'

MODEL_PY = """
import cupy, triton_python_backend_utils as pb
from model_probe import probe

class TritonPythonModel:
    {kind} execute(self, requests):
        probe.x = x = requests[0].inputs()[0]
        probe.stream = cupy.cuda.get_current_stream()
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", x)])]
"""


class DeviceArray:
    device = types.SimpleNamespace(id=0)

    def __init__(self, memory):
        self.memory, self.dtype = memory, memory.dtype
        self.shape, self.ndim = memory.shape, memory.ndim
        self.flags, self.strides = memory.flags, memory.strides

    def __len__(self):
        return len(self.memory)

    def reshape(self, shape):
        return DeviceArray(self.memory.reshape(shape))

    def copy(self):
        return DeviceArray(self.memory.copy())

    def get(self):
        return self.memory.copy()

    def __dlpack__(self, stream=None, **options):
        assert min(self.strides) >= 0, "PyTorch would abort"
        self.consumer = stream
        return self.memory.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.memory.__dlpack_device__()


class Stream:
    current = threading.local()

    def __init__(self, ptr):
        self.ptr, self.waits = ptr, 0

    def synchronize(self):
        self.waits += 1

    def __enter__(self):
        vars(Stream.current).setdefault("stack", []).append(self)
        return self

    def __exit__(self, *exception):
        Stream.current.stack.pop()


@pytest.fixture(autouse=True)
def cupy(monkeypatch):
    module, null = types.ModuleType("cupy"), Stream(0)
    module.ndarray = DeviceArray
    module.cuda = types.SimpleNamespace(
        Device=contextlib.nullcontext,
        get_current_stream=lambda device=-1: [null, *getattr(Stream.current, "stack", ())][-1],
        runtime=types.SimpleNamespace(getDeviceCount=lambda: 1),
    )
    monkeypatch.setitem(sys.modules, "cupy", module)
    return module


@pytest.fixture
def x():
    return DeviceArray(np.arange(12, dtype=np.float32).reshape(2, 6))


@pytest.fixture
def open_python(folder):
    def open_python(config, kind="def", **options):
        folder.configure("m", config, signature="")
        folder.write("m/1/model.py", MODEL_PY.format(kind=kind))
        return folder.open(**options)

    return open_python


def test_a_backend_that_takes_device_tensors_gets_the_callers_memory(serve_spied, spy, x):
    spy.takes_device_tensors = True
    y = serve_spied(signature=RESHAPED).infer("m", {"x": x})["y"]
    given = spy.requests[0].inputs["x"]
    assert (type(given), given.shape) == (DeviceArray, (2, 2, 3))
    assert np.shares_memory(given.memory, x.memory)
    assert (type(y), y.get().tolist()) == (DeviceArray, x.memory.reshape(2, 3, 2).tolist())


@pytest.mark.parametrize("kind", ["onnx", "python"])
def test_other_backends_get_host_copies(folder, assert_same, kind):
    folder.add("m", scale=3, kind=kind, config="")
    outputs = folder.open().infer("m", {"x": DeviceArray(np.float32([1, 2]))})
    assert_same(outputs["y"], np.float32([3, 6]))


@pytest.mark.parametrize(
    ("shape", "dtype", "fault"),
    [
        ((2, 6), np.float16, "has dtype float16, but TYPE_FP32"),
        ((2, 5), np.float32, r"has shape \[2, 5\]"),
        ((5, 6), np.float32, "has a batch of 5"),
    ],
)
def test_device_tensors_are_checked_both_ways(serve_spied, spy, x, shape, dtype, fault):
    repo, wrong = serve_spied(signature=RESHAPED), np.zeros(shape, dtype)
    with pytest.raises(sc.InvalidRequest, match=f"input 'x' {fault}"):
        repo.infer("m", {"x": DeviceArray(wrong)})
    spy.respond = lambda inputs: {"y": DeviceArray(wrong)}
    with pytest.raises(sc.InferenceError, match="output 'y' has"):
        repo.infer("m", {"x": x})


def test_a_python_model_may_ask_for_device_tensors(open_python, probe, x):
    y = open_python(FORCE_CPU.format("no")).infer("m", {"x": x})["y"]
    assert (probe.x.is_cpu(), probe.x.shape(), probe.x.triton_dtype()) == (False, [2, 6], 11)
    assert np.shares_memory(np.from_dlpack(probe.x), x.memory)
    with pytest.raises(Exception, match="'x' is on a GPU"):
        probe.x.as_numpy()
    assert y.get().tolist() == x.memory.tolist()
    assert not np.shares_memory(y.memory, x.memory)


def test_an_export_waits_only_if_the_consumer_names_no_stream(open_python, probe, x):
    open_python(FORCE_CPU.format("no")).infer("m", {"x": x})
    with Stream(7) as stream:
        probe.x.__dlpack__(stream=9)
        assert (x.consumer, stream.waits) == (9, 0)
        probe.x.to_dlpack()
        assert stream.waits == 1


def test_a_tensor_waits_for_the_stream_that_it_is_made_under(x):
    with Stream(7) as stream:
        Tensor.from_dlpack("y", x)
    assert stream.waits == 1


def test_force_cpu_only_must_be_yes_or_no(open_python, load_error):
    repo = open_python(FORCE_CPU.format("false"), control="explicit")
    assert "'false', but must be yes or no" in load_error(repo)


@pytest.mark.parametrize("policy", [False, True])
@pytest.mark.parametrize("call", ["infer", "ainfer"])
@pytest.mark.parametrize("kind", ["def", "async def"])
def test_a_model_runs_on_its_callers_stream(open_python, probe, x, kind, call, policy):
    policies = {"cpu": {"cpu_cores": min(os.sched_getaffinity(0))}} if policy else {}
    repo = open_python(FORCE_CPU.format("no"), kind, host_policies=policies)
    infer = repo.infer if call == "infer" else lambda *args: asyncio.run(repo.ainfer(*args))
    with Stream(7) as stream:
        infer("m", {"x": x})
    assert probe.stream is stream
    assert stream.waits
    infer("m", {"x": x})
    assert probe.stream.ptr == 0


def test_cupy_without_a_driver_does_not_fail_a_host_request(open_python, cupy, assert_same):
    def fail():
        raise RuntimeError("cudaErrorInsufficientDriver")

    cupy.cuda.runtime.getDeviceCount = fail
    outputs = asyncio.run(open_python("").ainfer("m", {"x": np.ones(2)}))
    assert_same(outputs["y"], np.ones(2))


def test_the_pytorch_backend_uses_device_memory_in_place(folder, x):
    torch = pytest.importorskip("torch")

    class AsIfOnGpu(PyTorchBackend):
        def __init__(self, spec):
            super().__init__(spec)
            self.takes_device_tensors = True

    class Increment(torch.nn.Module):
        def forward(self, x):
            return x.add_(1) * 2

    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.jit.save(torch.jit.script(Increment()), file)
    for name in ("pytorch", "as_if"):
        folder.configure(name, f'backend: "{name}"', signature="")
        folder.write(f"{name}/1/model.pt", file.getvalue())
    repo, before = folder.open(backends={"as_if": AsIfOnGpu}), x.get()
    for name, after in (("pytorch", before), ("as_if", before + 1)):
        assert repo.infer(name, {"x": x})["OUTPUT__0"].tolist() == (2 * before + 2).tolist()
        assert x.memory.tolist() == after.tolist()
    backwards = DeviceArray(before[:, ::-1])
    y = repo.infer("as_if", {"x": backwards})["OUTPUT__0"]
    assert y.tolist() == (2 * before[:, ::-1] + 2).tolist()


@pytest.mark.parametrize("rows", [1, 2])
def test_a_python_model_exports_no_negative_strides(open_python, probe, x, rows):
    backwards = x.memory[:rows][::-1]
    open_python(FORCE_CPU.format("no")).infer("m", {"x": DeviceArray(backwards)})
    assert np.from_dlpack(probe.x).tolist() == backwards.tolist()


@pytest.mark.parametrize("options", [{}, {"max_version": (1, 0)}], ids=["legacy", "versioned"])
def test_a_capsule_with_negative_strides_never_reaches_pytorch(monkeypatch, x, options):
    pytest.importorskip("torch")

    def refuse(source):
        raise BufferError("it is on a GPU")

    monkeypatch.setattr(np, "from_dlpack", refuse)
    transposed = Tensor.from_dlpack("y", x.memory.T.__dlpack__(**options))
    assert transposed.as_numpy().tolist() == x.memory.T.tolist()
    with pytest.raises(TritonModelException, match="'y' has negative strides"):
        Tensor.from_dlpack("y", x.memory[::-1].__dlpack__(**options))


@pytest.fixture
def torch_as_if_on_gpu(monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: Stream(0))
    return torch


def test_a_parameter_is_served_as_its_tensor(serve_spied, spy, torch_as_if_on_gpu):
    torch = torch_as_if_on_gpu
    parameter = torch.nn.Parameter(torch.ones(2))
    spy.takes_device_tensors, spy.respond = True, lambda inputs: {"y": parameter}
    y = serve_spied().infer("m", {"x": parameter})["y"]
    for tensor in spy.requests[0].inputs["x"], y:
        assert (type(tensor), tensor.data_ptr()) == (torch.Tensor, parameter.data_ptr())
    assert not Tensor.from_dlpack("y", parameter).is_cpu()


def test_a_sparse_device_tensor_is_named(serve_spied, torch_as_if_on_gpu):
    with pytest.raises(sc.InvalidRequest, match="input 'x' is sparse"):
        serve_spied().infer("m", {"x": torch_as_if_on_gpu.ones(2).to_sparse()})

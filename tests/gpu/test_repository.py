"""CUDA tensors through `Repository.infer`."""

import asyncio
import contextlib
import os

import pytest

import servecore as sc

CONFIG = """
max_batch_size: 8
input { name: "x" data_type: TYPE_FP32 dims: 1200 reshape { shape: [30, 40] } }
output { name: "y" data_type: TYPE_FP32 dims: 1200 reshape { shape: [30, 40] } }
instance_group { kind: KIND_GPU gpus: 0 }
"""
CACHED = "response_cache { enable: true }"
ON_DEVICE = 'parameters { key: "FORCE_CPU_ONLY_INPUT_TENSORS" value { string_value: "no" } }'

MODEL_PY = """
import torch, triton_python_backend_utils as pb

class TritonPythonModel:
    {kind} execute(self, requests):
        x = requests[0].inputs()[0]
        y = torch.from_dlpack(x) * 2
        assert x.is_cpu() == y.is_cpu
        return [pb.InferenceResponse([pb.Tensor.from_dlpack("y", y)])]
"""


@pytest.fixture
def serve(tmp_path, pytorch):
    """Serve `y = 2 * x` from an export, or from a model.py whose `execute` is of this kind."""
    torch, version = pytorch.torch, tmp_path / "m" / "1"
    version.mkdir(parents=True)

    class Double(torch.nn.Module):
        def forward(self, x):
            return x * 2

    def serve(kind, config="", **options):
        (version.parent / "config.pbtxt").write_text(CONFIG + config)
        if kind == "export":
            exported = torch.export.export(Double(), (torch.ones(2, 30, 40),))
            torch.export.save(exported, version / "model.pt2")
        else:
            (version / "model.py").write_text(MODEL_PY.format(kind=kind))
        return stack.enter_context(sc.Repository(tmp_path, **options))

    with contextlib.ExitStack() as stack:
        yield serve


@pytest.mark.parametrize(
    ("kind", "config"), [("export", ""), ("def", ON_DEVICE)], ids=["pytorch", "python"]
)
def test_outputs_are_where_the_inputs_were_and_are_cached(
    serve, cache, library, pytorch, random_array, assert_same, kind, config
):
    repo, x = serve(kind, CACHED + config, cache=cache), random_array(2, 1200)
    for cached in (False, True):
        outputs = repo.infer("m", {"x": library.upload(x)})
        assert (outputs.cached, outputs["y"].is_cuda) == (cached, True)
        assert_same(pytorch.download(outputs["y"]), x * 2)
        assert_same(repo.infer("m", {"x": x})["y"], x * 2)


def test_a_python_model_gets_host_copies_by_default(serve, library, random_array, assert_same):
    x = random_array(2, 1200)
    assert_same(serve("def").infer("m", {"x": library.upload(x)})["y"], x * 2)


def test_a_wrong_tensor_is_refused(serve, library, random_array):
    repo = serve("def")
    with pytest.raises(sc.InvalidRequest, match="'x' has dtype bfloat16, but TYPE_FP32"):
        repo.infer("m", {"x": library.upload(random_array(2, 1200, dtype="bfloat16"))})
    with pytest.raises(sc.InvalidRequest, match=r"'x' has shape \[2, 7\]"):
        repo.infer("m", {"x": library.upload(random_array(2, 7))})


@pytest.mark.parametrize("way", ["same thread", "ainfer", "host policy"])
@pytest.mark.parametrize(
    ("kind", "config"), [("export", ""), ("async def", ON_DEVICE)], ids=["pytorch", "python"]
)
def test_a_model_on_any_thread_sees_an_input_that_is_still_queued(
    serve, stream_library, pytorch, random_array, assert_same, kind, config, way
):
    policies = {"gpu_0": {"cpu_cores": min(os.sched_getaffinity(0))}}
    repo = serve(kind, config, host_policies=policies if way == "host policy" else {})
    new = random_array(2, 1200)
    x, source, side = (
        stream_library.upload(random_array(2, 1200)),
        stream_library.upload(new),
        stream_library.stream(),
    )

    def infer():
        if way == "ainfer":
            return asyncio.run(repo.ainfer("m", {"x": x}))["y"]
        return repo.infer("m", {"x": x})["y"]

    stream_library.wait()
    with stream_library.on(side):
        infer()  # loading kernels may wait for the whole device, and so hide a race
        stream_library.delay()
        x[:] = source
        assert stream_library.is_busy(side)
        y = infer()
    assert_same(pytorch.download(y), new * 2)


@pytest.mark.parametrize("kind", ["export", "script"])
@pytest.mark.filterwarnings("ignore")  # TorchScript is deprecated
def test_kind_model_keeps_the_models_devices(tmp_path, pytorch, random_array, assert_same, kind):
    torch, x = pytorch.torch, random_array(4)

    class Scale(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.full((4,), 2.0, device="cuda:0"))

        def forward(self, x):
            return x.to("cuda:0") * self.factor

    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / "m/config.pbtxt").write_text("instance_group { kind: KIND_MODEL }")
    if kind == "export":
        exported = torch.export.export(Scale(), (torch.ones(4, device="cuda:0"),))
        torch.export.save(exported, tmp_path / "m/1/model.pt2")
    else:
        torch.jit.save(torch.jit.trace(Scale(), torch.ones(4)), tmp_path / "m/1/model.pt")
    with sc.Repository(tmp_path) as repo:
        assert_same(repo.infer("m", {"x": x})["OUTPUT__0"], x * 2)


def test_a_python_model_is_told_of_the_gpu_and_a_child_can_still_use_it(tmp_path, run_python):
    (tmp_path / "models/m/1").mkdir(parents=True)
    (tmp_path / "models/m/config.pbtxt").write_text('backend: "python"')
    (tmp_path / "models/m/1/model.py").write_text(
        "class TritonPythonModel:\n"
        "    execute = print\n"
        "    def initialize(self, args): print(args['model_instance_kind'], flush=True)"
    )
    printed = run_python("""
        import os, servecore as sc

        with sc.Repository("models"):
            if os.fork() == 0:
                sc.Cache("1MiB", device="cuda:0")
                os._exit(0)
            print(os.wait()[1])
    """)
    assert printed.split() == ["GPU", "0"]

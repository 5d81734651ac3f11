"""Fixtures for model tests: real models on disk, and a probe that records and pauses them."""

import collections
import contextlib
import importlib
import os
import sys
import tempfile
import threading
import types
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from waiting import DEADLINE, eventually

import servecore as sc

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


SIGNATURE = """
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 }
"""

SCALING_MODEL = """
from pathlib import Path

import safetensors.numpy
import triton_python_backend_utils as pb_utils
from model_probe import probe


class TritonPythonModel:
    def initialize(self, args):
        self.label = f"{args['model_name']}/{args['model_version']}"
        weights = Path(__file__).with_name("model.safetensors").read_bytes()
        self.scale = safetensors.numpy.load(weights)["scale"]
        probe(f"load {self.label}")

    def execute(self, requests):
        probe(f"infer {self.label}")
        inputs = [pb_utils.get_input_tensor_by_name(request, "x") for request in requests]
        outputs = [pb_utils.Tensor("y", x.as_numpy() * self.scale) for x in inputs]
        return [pb_utils.InferenceResponse([y]) for y in outputs]

    def finalize(self):
        self.scale = None
        probe(f"close {self.label}")
"""


class Pause:
    """Blocks the thread that reaches it until the test calls `resume`."""

    def __init__(self):
        self._reached, self._resumed = threading.Event(), threading.Event()

    def block(self):
        self._reached.set()
        assert self._resumed.wait(2 * DEADLINE)

    def wait_until_reached(self):
        assert self._reached.wait(DEADLINE)

    def resume(self):
        self._resumed.set()


class Probe:
    """Records events such as "load m/1", and can pause or fail an event's next occurrence."""

    def __init__(self):
        self.events = []
        self._actions = collections.defaultdict(collections.deque)
        self._pauses = []

    def __call__(self, event):
        self.events.append(event)
        try:
            action = self._actions[event].popleft()
        except IndexError:
            return
        action()

    def on(self, event, action):
        self._actions[event].append(action)

    def pause_at(self, event):
        self._pauses.append(pause := Pause())
        self.on(event, pause.block)
        return pause

    def fail(self, event, message="out of luck"):
        def fail():
            raise RuntimeError(message)

        self.on(event, fail)

    def count(self, event):
        return self.events.count(event)

    def seen(self, prefix):
        return [event for event in self.events if event.startswith(prefix)]

    def resume_all(self):
        for pause in self._pauses:
            pause.resume()


@pytest.fixture
def probe(monkeypatch):
    probe = Probe()
    module = types.ModuleType("model_probe")
    module.probe = probe
    monkeypatch.setitem(sys.modules, module.__name__, module)
    return probe


class Loaded:
    """The model object that `open_lifecycle`'s default loader returns."""

    def __init__(self, probe, name, version):
        self.probe, self.label, self.closes = probe, f"{name}/{version}", 0
        probe(f"load {self.label}")

    def __call__(self, text):
        return f"{self.label} got {text}"

    def close(self):
        self.closes += 1
        self.probe(f"close {self.label}")


@pytest.fixture
def open_lifecycle(probe):
    with contextlib.ExitStack() as stack:

        def open_lifecycle(loader=lambda name, version: Loaded(probe, name, version), **options):
            return stack.enter_context(sc.Lifecycle(loader, **options))

        yield open_lifecycle
        probe.resume_all()


@pytest.fixture
def lifecycle(open_lifecycle):
    return open_lifecycle()


def weights(scale):
    return {"scale": np.array([scale], np.float32)}


def scaling_graph(scale):
    x, y = (onnx.helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["n"]) for n in "xy")
    constant = onnx.numpy_helper.from_array(weights(scale)["scale"], "scale")
    node = onnx.helper.make_node("Mul", ["x", "scale"], ["y"])
    graph = onnx.helper.make_graph([node], "scaling", [x], [y], [constant])
    opsets = [onnx.helper.make_opsetid("", 17)]
    return onnx.helper.make_model(graph, opset_imports=opsets, ir_version=8).SerializeToString()


class Folder:
    """A repository on disk, of ONNX and Python models that each compute `y = scale * x`."""

    def __init__(self, base, stack):
        self.root, self._base, self._stack = base / "models", base, stack
        self._source = base / "scaling_model.py"
        self._source.write_text(SCALING_MODEL)
        self.root.mkdir()

    def __truediv__(self, relative):
        return self.root / relative

    def write(self, relative, content):
        """Replace a file atomically, so that no poll sees half of it. Any thread may call this."""
        path, staged = self / relative, self._base / f"staged-{threading.get_ident()}"
        staged.write_bytes(content.encode() if isinstance(content, str) else content)
        path.parent.mkdir(parents=True, exist_ok=True)
        return staged.replace(path)

    def configure(self, name, text="", *, signature=SIGNATURE):
        self.write(f"{name}/config.pbtxt", signature + text)

    def add(self, name, version=1, *, scale=None, kind="python", config=None):
        """Write a version without a manifest. Its scale defaults to its number."""
        scale = int(version) if scale is None else scale
        if config is not None:
            self.configure(name, config)
        staged = Path(tempfile.mkdtemp(dir=self._base))
        if kind == "onnx":
            (staged / "model.onnx").write_bytes(scaling_graph(scale))
        else:
            (staged / "model.py").write_text(SCALING_MODEL)
            safetensors.numpy.save_file(weights(scale), staged / "model.safetensors")
        target = self / name / str(version)
        target.parent.mkdir(exist_ok=True)
        if not target.exists():
            return staged.rename(target)
        for file in staged.iterdir():
            file.replace(target / file.name)
        return target

    def publish(self, name, scale, **options):
        files = {"model.py": self._source}
        return sc.publish(self.root, name, weights(scale), files=files, **options)

    def corrupt(self, name, version):
        """Make a published version fail its manifest, while leaving it loadable."""
        self.write(f"{name}/{version}/model.safetensors", safetensors.numpy.save(weights(-1)))

    def remove(self, relative):
        (self / relative).rename(Path(tempfile.mkdtemp(dir=self._base), "removed"))

    def open(self, **options):
        return self._stack.enter_context(sc.Repository(self.root, **options))


@pytest.fixture
def folder(tmp_path, probe):
    with contextlib.ExitStack() as stack:
        yield Folder(tmp_path, stack)
        probe.resume_all()


@pytest.fixture(scope="session")
def ask():
    """Send 1 to a scaling model. The answer's `.scale` tells which weights gave it."""

    def ask(repo, name="m", **options):
        result = repo.infer(name, {"x": np.ones(1, np.float32)}, **options)
        return types.SimpleNamespace(
            scale=result["y"].item(), version=result.version, cached=result.cached
        )

    return ask


@pytest.fixture(scope="session")
def ready():
    """Return a function that lists a model's READY versions."""

    def ready(repo, name="m"):
        states = repo.states(name).items()
        return sorted(v for v, record in states if record.state is sc.ModelState.READY)

    return ready


@pytest.fixture(scope="session")
def load_error():
    """Load a model that must fail to, and return the reason."""

    def load_error(repo, name="m", **options):
        error = repo.load(name, **options).exception(DEADLINE)
        assert isinstance(error, sc.ModelUnavailable)
        return str(error)

    return load_error


@pytest.fixture
def wait_for_polls(folder):
    """Wait until polling has loaded four successive versions of an unrelated model.

    By then, any load that earlier changes to the folder would cause has been started.
    """

    def wait_for_polls(repo):
        for _ in range(4):
            version = folder.publish("clock", 0)
            eventually(lambda v=version: repo.state("clock", v) is sc.ModelState.READY)

    return wait_for_polls


@pytest.fixture
def spy(probe):
    """A backend that records its specs and requests. Its `respond` answers `y = x`."""

    class Spy(sc.models.Backend):
        specs, requests, respond = [], [], staticmethod(lambda inputs: {"y": inputs["x"].copy()})

        def __init__(self, spec):
            super().__init__(spec)
            self.label = f"{spec.name}/{spec.version}"
            self.specs.append(spec)
            probe(f"load {self.label}")

        def infer(self, inputs, outputs, parameters):
            request = {"inputs": inputs, "outputs": list(outputs), "parameters": dict(parameters)}
            self.requests.append(types.SimpleNamespace(instance=self, **request))
            probe(f"infer {self.label}")
            return Spy.respond(inputs)

        def close(self):
            probe(f"close {self.label}")

    return Spy


@pytest.fixture
def open_spied(folder, spy):
    """Open a repository in which model "m" has the spy as its backend, and is not yet loaded."""

    def open_spied(config="", *, signature=SIGNATURE, **options):
        folder.configure("m", f'backend: "spy" {config}', signature=signature)
        folder.write("m/1/data", "")
        return folder.open(backends={"spy": spy}, control="explicit", **options)

    return open_spied


@pytest.fixture
def serve_spied(open_spied):
    """As `open_spied`, with the model loaded."""

    def serve_spied(*args, **options):
        repo = open_spied(*args, **options)
        repo.load("m").result(DEADLINE)
        return repo

    return serve_spied


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Make a distribution visible that offers one object as an entry point."""

    def install_plugin(group, name, target):
        module = types.ModuleType("some_plugin")
        module.target = target
        monkeypatch.setitem(sys.modules, module.__name__, module)
        info = tmp_path / "site" / "some_plugin-1.0.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: some-plugin\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[{group}]\n{name} = some_plugin:target\n")
        monkeypatch.syspath_prepend(info.parent)
        importlib.invalidate_caches()

    return install_plugin

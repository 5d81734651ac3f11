"""Fixtures for backend tests: a repository to write models into."""

import textwrap

import pytest
from waiting import DEADLINE

import servecore as sc
from servecore.models import InstanceSpec


class ExplicitRepository:
    """Writes models into a repository with `control="explicit"`, opened at the first load."""

    def __init__(self, root):
        self.root, self.options, self.repo = root, {}, None
        root.mkdir()

    def write(self, files, name="m"):
        for relative, content in files.items():
            path = self.root / name / relative
            path.parent.mkdir(parents=True, exist_ok=True)
            is_text = isinstance(content, str)
            path.write_bytes(textwrap.dedent(content).encode() if is_text else content)

    def start(self, files, config="", name="m"):
        self.write(files | ({"config.pbtxt": config} if config else {}), name)
        if self.repo is None:
            self.repo = sc.Repository(self.root, control="explicit", **self.options)
        return self.repo.load(name)

    def load(self, files, config="", name="m"):
        """Return a function that sends the model its keyword arguments."""
        self.start(files, config, name).result(DEADLINE)
        return lambda **inputs: self.repo.infer(name, inputs)

    def load_error(self, files, config=""):
        """Return why a model fails to load."""
        error = self.start(files, config).exception(DEADLINE)
        assert isinstance(error, sc.ModelUnavailable)
        return str(error)

    def spec(self, filename, content, **fields):
        """Write a model file, and return a spec with which to construct a backend directly."""
        self.write({f"1/{filename}": content})
        location = self.root / "m"
        return InstanceSpec(
            **{"name": "m", "version": 1, "instance_name": "m_0_0", "location": location}
            | {"file": location / "1" / filename, "config": {}, "settings": {}, "gpu": None}
            | fields
        )


@pytest.fixture
def models(tmp_path):
    models = ExplicitRepository(tmp_path / "models")
    yield models
    if models.repo is not None:
        models.repo.close()


@pytest.fixture(scope="session")
def model_py():
    """Write a model.py whose `execute` runs `body`, and then answers with `str(answer)`."""

    def model_py(body, top="", methods=""):
        def block(code, depth):
            return textwrap.indent(textwrap.dedent(code), "    " * depth)

        return "\n".join(
            [
                block(top, 0),
                "import json, numpy as np, triton_python_backend_utils as pb",
                "class TritonPythonModel:",
                block(methods, 1),
                "    def execute(self, requests):",
                "        (request,) = requests",
                block(body, 2),
                "        text = np.array(str(answer), dtype=object)",
                "        return [pb.InferenceResponse([pb.Tensor('answer', text)])]",
            ]
        )

    return model_py


@pytest.fixture(scope="session")
def answer_of():
    """Read the answer of a `model_py` model."""
    return lambda outputs: outputs["answer"].item().decode()

"""A repository caches a model's device outputs under its device inputs."""

import asyncio

import cupy
import numpy as np
import pytest
from samples import KIB, assert_holds, random_array

import servecore as sc

CONFIG = """
backend: "python"
input { name: "x" data_type: TYPE_UINT8 dims: -1 }
output { name: "y" data_type: TYPE_UINT8 dims: -1 }
response_cache { enable: true }
"""

MODEL = """
import cupy
import triton_python_backend_utils as pb_utils


class TritonPythonModel:
    def execute(self, requests):
        y = cupy.asarray(~requests[0].inputs()[0].as_numpy())
        return [pb_utils.InferenceResponse([pb_utils.Tensor.from_dlpack("y", y)])]
"""

WAYS = {
    "infer": lambda repo, inputs: repo.infer("m", inputs),
    "ainfer": lambda repo, inputs: asyncio.run(repo.ainfer("m", inputs)),
}


@pytest.mark.parametrize("ask", WAYS.values(), ids=WAYS)
def test_hit_equals_the_models_answer_on_any_stream(each_cache, tmp_path, ask):
    (tmp_path / "m/1").mkdir(parents=True)
    (tmp_path / "m/config.pbtxt").write_text(CONFIG)
    (tmp_path / "m/1/model.py").write_text(MODEL)
    host = random_array(4 * KIB)
    with sc.Repository(tmp_path, cache=each_cache) as repo:
        for x, cached in (host, False), (host, True), (np.flip(host), False):
            with cupy.Stream():
                result = ask(repo, {"x": cupy.asarray(x)})
                assert result.cached is cached
                assert_holds(result["y"], ~x)

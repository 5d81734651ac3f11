"""A server that most of the gRPC tests share."""

import pytest
from grpc_serving import Server

CODED = """
import json
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        code = getattr(pb.TritonError, json.loads(requests[0].parameters())["code"])
        return [pb.InferenceResponse(error=pb.TritonError("no luck", code))]
"""
LABELLED = """
response_cache { enable: true } max_batch_size: 4
input { name: "x" data_type: TYPE_FP32 dims: -1 }
output { name: "y" data_type: TYPE_FP32 dims: -1 label_filename: "labels.txt" }
"""


@pytest.fixture(scope="module")
def server(new_models):
    """A message may have 1 MiB, and so may all that are in flight. Four misses may wait."""
    models = new_models()
    models.echo("echo")
    models.write("coded", CODED, "")
    models.write("pets", models.source(1), LABELLED)
    (models.root / "pets/labels.txt").write_text("ant\nbee\ncat\n")
    for name in "double", "counted", "queued", "member":
        models.scaling(name, 2)
    models.chain("chain", "member")
    models.scaling("spare", 7)
    for version in (1, 2):
        models.scaling("versions", 10 * version, version=version, config="version_policy {all {}}")
    levels = "dynamic_batching { priority_levels: 2 default_priority_level: 2 }"
    models.scaling("ranked", 2, config=levels)
    names = {folder.name for folder in models.root.iterdir()} - {"spare", "chain", "member"}
    with Server(
        models.root,
        "--cache-config=local,size=16MiB",
        "--http-max-input-size=1MiB",
        "--http-max-bytes-in-flight=1MiB",
        "--max-queue-size=4",
        "--model-control-mode=explicit",
        *(f"--load-model={name}" for name in names),
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return server.grpc_client()


@pytest.fixture(scope="module")
def stub(server):
    return server.stub()

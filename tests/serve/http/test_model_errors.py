"""A Python model's error codes reach the client as Triton's statuses."""

import pytest
from serving import Server

CODED = """
import json
import triton_python_backend_utils as pb

class TritonPythonModel:
    def execute(self, requests):
        code = getattr(pb.TritonError, json.loads(requests[0].parameters())["code"])
        return [pb.InferenceResponse(error=pb.TritonError("no luck", code))]
"""


@pytest.fixture(scope="module")
def server(new_models):
    models = new_models()
    models.scaling("coded", 1)
    models.write("coded", CODED, None)
    models.chain("inner", "coded")
    models.chain("outer", "inner")
    with Server(models.root, "--cache-config=local,size=1MiB") as server:
        yield server


@pytest.mark.parametrize("model", ["coded", "outer"])
@pytest.mark.parametrize(
    ("code", "status"),
    [
        ("UNKNOWN", 400),
        ("INTERNAL", 500),
        ("NOT_FOUND", 404),
        ("INVALID_ARG", 400),
        ("UNAVAILABLE", 503),
        ("UNSUPPORTED", 501),
        ("ALREADY_EXISTS", 400),
        ("CANCELLED", 400),
    ],
)
def test_a_models_error_code_sets_the_status(server, as_json, x, model, code, status):
    reply = server.ask(f"/v2/models/{model}/infer", as_json(x, code=code))
    assert reply.status == status
    assert reply.json()["error"].endswith("no luck")

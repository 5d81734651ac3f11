"""Health, metadata, statistics and model control over gRPC."""

import pytest
from grpc_serving import as_inputs
from tritonclient.grpc.model_config_pb2 import TYPE_FP32
from tritonclient.utils import InferenceServerException

import servecore as sc


def ready_in_index(client):
    return {row.name for row in client.get_model_repository_index().models if row.state == "READY"}


def test_health_and_server_metadata(server, client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready("versions") and client.is_model_ready("versions", "1")
    assert not client.is_model_ready("versions", "3") and not client.is_model_ready("absent")
    assert server.channel().unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"
    metadata = client.get_server_metadata()
    assert (metadata.name, metadata.version) == ("servecore", sc.__version__)
    assert metadata.extensions == server.ask("/v2").json()["extensions"]


def test_model_metadata_and_config(client):
    assert client.get_model_metadata("versions").versions == ["1", "2"]
    (tensor,) = client.get_model_metadata("pets").inputs
    assert (tensor.name, tensor.datatype, tensor.shape) == ("x", "FP32", [-1, -1])
    config = client.get_model_config("pets").config
    assert (config.name, config.max_batch_size, config.response_cache.enable) == ("pets", 4, True)
    assert (config.input[0].data_type, config.input[0].dims) == (TYPE_FP32, [-1])
    assert client.get_model_config("ranked").config.dynamic_batching.priority_levels == 2
    assert client.get_model_config("versions", "1").config.version_policy.HasField("all")


def test_statistics_count_both_protocols(server, client, as_json, x):
    client.infer("counted", as_inputs(x=x))
    server.ask("/v2/models/counted/infer", as_json(x))
    (found,) = client.get_inference_statistics("counted").model_stats
    counts = found.inference_stats
    assert (found.execution_count, counts.success.count, counts.cache_hit.count) == (1, 2, 1)
    assert {"counted", "echo"} < {row.name for row in client.get_inference_statistics().model_stats}


def test_an_ensemble_is_loaded_and_unloaded_with_its_member(client, x):
    client.load_model("chain")
    assert {"chain", "member"} <= ready_in_index(client)
    assert client.get_model_config("chain").config.ensemble_scheduling.step[0].model_version == -1
    assert client.infer("chain", as_inputs(x=x)).as_numpy("y").tolist() == list(2 * x)
    client.unload_model("chain", unload_dependents=True)
    assert not {"chain", "member"} & ready_in_index(client)


@pytest.mark.parametrize(
    ("call", "status"),
    [
        (lambda client: client.load_model("spare", config="{}"), "PERMISSION_DENIED"),
        (lambda client: client.load_model("spare", files={"file:1/a": b""}), "PERMISSION_DENIED"),
        (lambda client: client.get_model_metadata("absent"), "NOT_FOUND"),
        (lambda client: client.get_trace_settings(), "UNIMPLEMENTED"),
    ],
)
def test_a_refused_call_has_its_status(client, call, status):
    with pytest.raises(InferenceServerException) as raised:
        call(client)
    assert raised.value.status() == f"StatusCode.{status}"
    assert not client.is_model_ready("spare")

"""Health, metadata, configs and statistics, as Triton's client reads them."""

import time

import pytest
from serving import as_inputs
from tritonclient.utils import InferenceServerException

import servecore as sc


def test_the_server_is_live_and_ready(client):
    assert client.is_server_live() and client.is_server_ready()


def test_server_metadata_lists_the_extensions(client):
    found = client.get_server_metadata()
    assert (found["name"], found["version"]) == ("servecore", sc.__version__)
    extensions = {"binary_tensor_data", "model_configuration", "model_repository", "statistics"}
    assert extensions <= set(found["extensions"])


@pytest.mark.parametrize(
    ("name", "version", "ready"),
    [
        ("double", "", True),
        ("versions", "1", True),
        ("chain", "", True),
        ('odd "name" é', "", True),
        ("versions", "3", False),
        ("versions", "newest", False),
        ("absent", "", False),
    ],
)
def test_model_readiness(client, name, version, ready):
    assert client.is_model_ready(name, version) is ready


def test_model_metadata(client):
    assert client.get_model_metadata("versions") == {
        "name": "versions",
        "versions": ["1", "2"],
        "platform": "python",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": [-1]}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [-1]}],
    }
    assert client.get_model_metadata("versions", "1")["versions"] == ["1"]
    assert client.get_model_metadata("chain")["platform"] == "ensemble"


def test_metadata_has_the_batch_axis_and_the_protocols_types(client):
    assert client.get_model_metadata("pair")["inputs"][0]["shape"] == [-1, 2, -1]
    assert client.get_model_metadata("text")["inputs"][0]["datatype"] == "BYTES"


def test_a_config_has_its_defaults_and_numbers_as_numbers(client):
    config = client.get_model_config("pair")
    assert (config["name"], config["backend"], config["max_batch_size"]) == ("pair", "python", 4)
    (declared,) = config["input"]
    assert (declared["data_type"], declared["dims"]) == ("TYPE_INT16", [2, -1])
    assert client.get_model_config("double", "1")["max_batch_size"] == 0


def test_a_config_has_the_version_policy_and_instance_group_in_effect(client):
    config = client.get_model_config("double")
    assert config["version_policy"] == {"latest": {"num_versions": 1}}
    (group,) = config["instance_group"]
    assert (group["name"], group["kind"], group["count"]) == ("double", "KIND_CPU", 1)
    assert client.get_model_config("versions")["version_policy"] == {"all": {}}
    assert client.get_model_config("chain")["instance_group"] == []


@pytest.mark.parametrize(
    "call", ["get_model_metadata", "get_model_config", "get_inference_statistics"]
)
def test_an_unknown_model_or_version_is_404(client, call):
    with pytest.raises(InferenceServerException, match=r"\[404\].*'absent'"):
        getattr(client, call)("absent")
    with pytest.raises(InferenceServerException, match=r"\[404\].*no version 9"):
        getattr(client, call)("double", "9")


def test_statistics_count_a_hit_as_a_success_and_no_execution(server, client, x):
    before = time.time()
    for _ in range(3):
        client.infer("counted", as_inputs({"x": x}))
    with pytest.raises(InferenceServerException):
        client.infer("counted", as_inputs({"x": x}), parameters={"fail": "no"})
    (stats,) = client.get_inference_statistics("counted")["model_stats"]
    assert (stats["name"], stats["version"]) == ("counted", "1")
    assert (stats["inference_count"], stats["execution_count"]) == (1, 1)
    assert before - 1 < stats["last_inference"] / 1000 < time.time() + 1
    expected = {"success": 3, "fail": 1, "cache_hit": 2, "cache_miss": 1, "compute_infer": 1}
    assert {kind: stats["inference_stats"][kind]["count"] for kind in expected} == expected
    assert all(stats["inference_stats"][kind]["ns"] > 0 for kind in expected)
    assert server.metrics()["nv_inference_request_success", "counted", "1"] == 3


def test_statistics_of_every_model_or_of_one_version(client):
    def listed(*which):
        found = client.get_inference_statistics(*which)["model_stats"]
        return {(stats["name"], stats["version"]) for stats in found}

    assert listed() > {("versions", "1"), ("versions", "2"), ("chain", "1")}
    assert listed("versions") == {("versions", "1"), ("versions", "2")}
    assert listed("versions", "1") == {("versions", "1")}


def test_metrics_are_prometheus_text(server):
    assert server.ask("/metrics").headers["content-type"].startswith("text/plain; version=0.0.4")
    assert {("nv_cache_util",), ("nv_inference_count", 'odd "name" é', "1")} < set(server.metrics())


def test_the_index_lists_versions_and_states(client):
    rows = client.get_model_repository_index()
    assert [row for row in rows if row["name"] == "versions"] == [
        {"name": "versions", "version": version, "state": "READY"} for version in "12"
    ]


@pytest.mark.parametrize("call", ["load_model", "unload_model"])
def test_loads_and_unloads_need_explicit_control(client, call):
    with pytest.raises(InferenceServerException, match=r"\[400\].*explicit"):
        getattr(client, call)("double")
    assert client.is_model_ready("double")


def test_start_up_prints_a_table_and_listens_on_loopback(server):
    rows = [line.split() for line in server.stdout.splitlines()]
    assert rows[0] == ["Model", "Version", "Status"]
    assert ["versions", "1", "READY"] in rows and ["versions", "2", "READY"] in rows
    assert server.host == "127.0.0.1"

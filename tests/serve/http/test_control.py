"""The repository extension, under explicit control."""

import json

import numpy as np
import pytest
from serving import Server, as_inputs
from tritonclient.utils import InferenceServerException
from waiting import eventually

ONE = {"x": np.ones(1, np.float32)}
EXPLICIT = "--model-control-mode=explicit", "--cache-config=local,size=1048576"


@pytest.fixture(scope="module")
def models(new_models):
    models = new_models()
    for name, scale in (("first", 1), ("a", 2), ("b", 3), ("c", 5)):
        models.scaling(name, scale)
    models.chain("ab", "a", "b")
    models.chain("bc", "b", "c")
    models.chain("outer", "ab", "c")
    models.broken("broken")
    return models


@pytest.fixture(scope="module")
def server(models):
    with Server(models.root, *EXPLICIT, "--load-model=first") as server:
        yield server


@pytest.fixture
def client(server):
    """Each test starts with only "first" loaded."""
    client = server.client()
    yield client
    for row in client.get_model_repository_index():
        if row["name"] != "first":
            client.unload_model(row["name"])


@pytest.fixture(scope="module")
def trusting(models):
    with Server(models.root, *EXPLICIT, "--allow-load-overrides") as server:
        yield server


def scale_of(client, name):
    return client.infer(name, as_inputs(ONE)).as_numpy("y").item()


def loaded(client):
    rows = client.get_model_repository_index()
    return {row["name"] for row in rows if row.get("state") == "READY"} - {"first"}


def test_only_the_named_models_load_at_first(server, client, models):
    models.scaling("idle", 1)
    assert {"name": "idle"} in client.get_model_repository_index()
    assert server.ask("/v2/repository/index", {"ready": True}).json() == [
        {"name": "first", "version": "1", "state": "READY"}
    ]
    with pytest.raises(InferenceServerException, match=r"\[503\].*is not loaded"):
        scale_of(client, "idle")


def test_load_and_unload_have_taken_effect_when_they_return(client):
    client.load_model("a")
    assert scale_of(client, "a") == 2
    client.unload_model("a")
    row = {"name": "a", "version": "1", "state": "UNAVAILABLE", "reason": "unloaded"}
    assert row in client.get_model_repository_index()
    assert client.is_server_ready() and not client.is_model_ready("a")
    with pytest.raises(InferenceServerException, match=r"\[503\].*unloaded"):
        scale_of(client, "a")


@pytest.mark.parametrize("unload", [False, True])
def test_new_weights_under_an_old_version_get_no_old_answer(client, models, unload):
    for scale in (7, 11):
        models.scaling("retrained", scale)
        client.load_model("retrained")
        assert scale_of(client, "retrained") == scale_of(client, "retrained") == scale
        if unload:
            client.unload_model("retrained")


def test_an_unload_lets_a_running_request_finish(server, client, as_json, gate):
    client.load_model("a")
    running = server.connect().begin("/v2/models/a/infer", as_json([1], **gate.parameters))
    gate.wait_until_reached()
    unloading = server.connect().begin("/v2/repository/models/a/unload", b"")
    eventually(lambda: not client.is_model_ready("a"))
    gate.open()
    assert running.reply().json()["outputs"][0]["data"] == [2]
    assert unloading.reply().status == 200


def test_a_failed_load_says_why_and_the_server_is_unready_until_it_is_unloaded(client):
    with pytest.raises(InferenceServerException, match=r"\[400\].*no weights"):
        client.load_model("broken")
    assert client.is_server_live() and not client.is_server_ready()
    client.unload_model("broken")
    assert client.is_server_ready()


@pytest.mark.parametrize(
    ("name", "status"), [("absent", 404), ("n" * 300, 404), ("%2E%2E", 400), ("..%2Fa", 404)]
)
def test_a_load_of_no_model_leaves_no_trace(server, client, name, status):
    before = client.get_model_repository_index()
    assert server.ask(f"/v2/repository/models/{name}/load", b"").status == status
    assert client.get_model_repository_index() == before
    assert client.is_server_ready()


def test_an_ensemble_loads_its_members_and_needs_them_to_be_ready(client):
    client.load_model("ab")
    assert (loaded(client), scale_of(client, "ab")) == ({"ab", "a", "b"}, 6)
    client.unload_model("b")
    assert not client.is_model_ready("ab") and not client.is_server_ready()
    client.unload_model("ab")
    assert loaded(client) == {"a"} and client.is_server_ready()


@pytest.mark.parametrize(
    ("before", "after", "left"),
    [([], [], set()), (["a"], [], {"a"}), ([], ["ab"], {*"ab", "ab"}), ([], ["bc"], {*"bc", "bc"})],
)
def test_unloading_dependents_keeps_what_is_wanted_for_another_reason(client, before, after, left):
    for name in (*before, "outer", *after):
        client.load_model(name)
    client.unload_model("outer", unload_dependents=True)
    assert loaded(client) == left


@pytest.mark.parametrize("brought", [{"config": "{}"}, {"files": {"file:1/model.py": b"1 / 0"}}])
def test_a_load_that_brings_a_config_or_files_is_refused(client, brought):
    with pytest.raises(InferenceServerException, match=r"\[403\].*--allow-load-overrides"):
        client.load_model("a", **brought)
    assert loaded(client) == set()


def test_the_flag_lets_a_load_bring_them(trusting, models):
    client, config = trusting.client(), json.dumps({"backend": "python", "max_batch_size": 4})
    client.load_model("a", config=config)
    assert client.get_model_config("a")["max_batch_size"] == 4
    client.load_model("new", config=config, files={"file:1/model.py": models.source(9).encode()})
    assert scale_of(client, "new") == 9
    assert not (models.root / "new").exists()


@pytest.mark.parametrize(
    ("parameters", "cause"),
    [
        ({"config": "{}", "file:../model.py": ""}, "outside the model's folder"),
        ({"config": "{}", "file:1/a\0b": ""}, "cannot write the file"),
        ({"config": "{}", "file:1/model.py": "not base64!"}, "is not base64"),
        ({"file:1/model.py": ""}, "must bring a config"),
        ({"config": '{"max_batch": 1}'}, "max_batch_size"),
        ({"config": '{"input":' + "[" * 50_000}, "nested too deeply"),
        ({"config": {}}, "must be a string"),
    ],
)
def test_what_a_load_brings_is_checked(trusting, parameters, cause):
    reply = trusting.ask("/v2/repository/models/bad/load", {"parameters": parameters})
    assert reply.status == 400
    assert cause in reply.json()["error"]

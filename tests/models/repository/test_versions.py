"""Which folders are models and versions, and which of them are served."""

import json

import pytest
from waiting import DEADLINE

import servecore as sc

ALL = "version_policy { all {} }"
LATEST_TWO = "version_policy { latest { num_versions: 2 } }"


@pytest.mark.parametrize("kind", ["python", "onnx"])
def test_model_file_needs_no_config(folder, ask, kind):
    folder.add("m", 3, scale=7, kind=kind)
    answer = ask(folder.open())
    assert (answer.scale, answer.version, answer.cached) == (7, 3, False)


@pytest.mark.parametrize(
    ("policy", "served"),
    [
        ("", [10]),
        (LATEST_TWO, [9, 10]),
        ("version_policy { latest { num_versions: 8 } }", [2, 9, 10]),
        (ALL, [2, 9, 10]),
        ("version_policy { specific { versions: [2, 9] } }", [2, 9]),
    ],
)
def test_version_policy_chooses_what_is_served(folder, ask, ready, policy, served):
    for version in 2, 9, 10:
        folder.add("m", version, config=policy)
    repo = folder.open()
    assert ready(repo) == served
    assert [ask(repo, version=version).scale for version in served] == served
    assert ask(repo).version == ask(repo, version=-1).version == served[-1]


def test_a_specific_version_with_no_folder_is_passed_over(folder, ready, caplog):
    folder.add("m", config="version_policy { specific { versions: [1, 3] } }")
    repo = folder.open()
    assert (ready(repo), repo.failures()) == ([1], {})
    assert "versions [3], which have no folders" in caplog.text
    folder.add("m", 3)
    repo.load("m").result(DEADLINE)
    assert ready(repo) == [1, 3]


def test_the_load_fails_if_no_specific_version_has_a_folder(folder, ready, load_error):
    folder.add("m", config="version_policy { specific { versions: 44 } }")
    repo = folder.open()
    assert "44" in load_error(repo)
    assert ready(repo) == []


def test_only_plain_integer_folders_are_versions(folder, ready):
    folder.add("m", config=ALL)
    for name in "02", "3.0", "v4", "-5", "+6", "7 ", "1_0", "\N{ARABIC-INDIC DIGIT EIGHT}", ".9":
        folder.add("m", name, scale=0)
    folder.write("m/11", "a file")
    assert ready(folder.open()) == [1]


def test_files_and_dot_folders_are_not_models(folder):
    folder.add("m")
    folder.add(".trash")
    folder.write("README.md", "Our models.")
    assert list(folder.open().states()) == ["m"]


def test_model_without_versions_says_so(folder, load_error):
    folder.configure("m")
    assert "version" in load_error(folder.open())


@pytest.mark.parametrize("name", ["../outside", "m/../../outside", "..", ".", "", "m\0", None])
def test_name_cannot_reach_outside_the_repository(folder, probe, name):
    outside = folder.add("../outside").parent.resolve()
    folder.configure("m")
    repo = folder.open(control="explicit")
    with pytest.raises(sc.InvalidRequest):
        repo.load(str(outside) if name is None else name)
    assert probe.events == []


def test_absent_model_is_not_found(folder, ask):
    repo = folder.open()
    with pytest.raises(sc.ModelNotFound, match="absent"):
        repo.load("absent").result(DEADLINE)
    with pytest.raises(sc.ModelNotFound, match="absent"):
        ask(repo, "absent")
    assert repo.states() == {}


def test_a_name_too_long_for_a_folder_is_not_found_and_not_remembered(open_spied):
    repo = open_spied()
    assert isinstance(repo.load("n" * 300).exception(DEADLINE), sc.ModelNotFound)
    assert repo.failures() == {}


def test_adding_a_version_leaves_the_others_loaded(folder, probe):
    folder.add("m", 1, config=ALL)
    repo = folder.open()
    folder.add("m", 2)
    repo.load("m").result(DEADLINE)
    assert probe.events == ["load m/1", "load m/2"]


def test_load_with_nothing_changed_reloads(folder, probe):
    folder.add("m")
    folder.open().load("m").result(DEADLINE)
    assert probe.events == ["load m/1", "load m/1", "close m/1"]


def test_changed_version_is_reloaded_when_another_is_added(folder, ask):
    folder.add("m", 1, config=ALL)
    repo = folder.open()
    folder.add("m", 1, scale=5)
    folder.add("m", 2)
    repo.load("m").result(DEADLINE)
    assert ask(repo, version=1).scale == 5


@pytest.mark.parametrize(
    ("path", "reloads"),
    [("m/vocabulary.txt", 1), ("m/assets/a.txt", 1), ("m/.git/HEAD", 0), ("m/__pycache__/a", 0)],
)
def test_shared_files_belong_to_every_version(folder, probe, path, reloads):
    folder.add("m", 1, config=ALL)
    repo = folder.open()
    folder.write(path, "new")
    folder.add("m", 2)
    repo.load("m").result(DEADLINE)
    assert probe.count("load m/1") == 1 + reloads


@pytest.mark.parametrize(
    ("path", "content"),
    [("m/2/model.onnx", "not a graph"), ("m/2/notes.txt", ""), ("m/config.pbtxt", "inptu {}")],
)
def test_broken_update_leaves_the_old_version_serving(folder, ask, load_error, path, content):
    folder.add("m", kind="onnx")
    repo = folder.open()
    folder.write(path, content)
    load_error(repo)
    assert repo.state("m", 1) is sc.ModelState.READY
    assert ask(repo).scale == 1


@pytest.mark.parametrize("path", ["m/1/model.safetensors", "m/1/added.txt", "m/shared.txt"])
def test_file_that_changes_during_a_load_fails_it(folder, probe, ready, load_error, path):
    folder.add("m")
    repo = folder.open(control="explicit")
    probe.on("load m/1", lambda: folder.write(path, "other bytes"))
    assert "changed" in load_error(repo)
    assert ready(repo) == []
    assert probe.count("close m/1") == 1


def test_version_that_arrives_during_a_load_does_not_fail_it(folder, probe, ready):
    folder.add("m")
    probe.on("load m/1", lambda: folder.add("m", 2))
    assert ready(folder.open()) == [1]


OVERRIDE = {"version_policy": {"specific": {"versions": [1]}}}


@pytest.mark.parametrize(
    "config",
    [OVERRIDE, json.dumps(OVERRIDE), "version_policy { specific { versions: 1 } }"],
    ids=["dict", "json", "pbtxt"],
)
def test_config_given_to_load_overrides_the_disk_once(folder, ready, config):
    folder.add("m", 1, config=ALL)
    folder.add("m", 2)
    repo = folder.open()
    repo.load("m", config=config).result(DEADLINE)
    assert ready(repo) == [1]
    assert "specific" in repo.config("m")["version_policy"]
    repo.load("m").result(DEADLINE)
    assert ready(repo) == [1, 2]


def test_config_shows_a_changed_version_policy(folder):
    folder.add("m", 1, config=ALL)
    folder.add("m", 2)
    repo = folder.open()
    folder.configure("m", "version_policy { latest { num_versions: 1 } }")
    repo.load("m").result(DEADLINE)
    assert repo.config("m")["version_policy"] == {"latest": {"num_versions": 1}}


def test_config_given_to_load_replaces_an_unreadable_one(folder, ask):
    folder.add("m", config="not a config")
    repo = folder.open()
    repo.load("m", config={"backend": "python"}).result(DEADLINE)
    assert ask(repo).scale == 1


@pytest.fixture
def publish_three(folder):
    """Publish versions 1 to 3, of which the last no longer matches its manifest."""

    def publish_three(policy):
        folder.configure("m", policy)
        assert [folder.publish("m", scale) for scale in (1, 2, 3)] == [1, 2, 3]
        folder.corrupt("m", 3)

    return publish_three


@pytest.mark.parametrize(("policy", "served"), [("", [2]), (LATEST_TWO, [1, 2]), (ALL, [1, 2])])
def test_start_up_skips_a_version_that_fails_its_manifest(
    folder, publish_three, probe, ready, policy, served
):
    publish_three(policy)
    repo = folder.open()
    assert ready(repo) == served
    assert repo.state("m", 3) is sc.ModelState.UNAVAILABLE
    assert "model.safetensors" in repo.states("m")[3].reason
    assert probe.count("load m/3") == 0


def test_specific_version_that_fails_its_manifest_fails_the_load(
    folder, publish_three, probe, load_error
):
    publish_three("version_policy { specific { versions: [2, 3] } }")
    assert "model.safetensors" in load_error(folder.open())
    assert probe.count("load m/3") == 0


def test_served_version_that_fails_its_manifest_goes_on_serving(folder, ask, load_error):
    folder.publish("m", 1)
    folder.publish("m", 2)
    repo = folder.open()
    folder.corrupt("m", 2)
    assert "model.safetensors" in load_error(repo)
    assert repo.state("m", 2) is sc.ModelState.READY
    assert ask(repo).scale == 2


def test_published_version_with_a_file_missing_is_skipped(folder, ask):
    folder.publish("m", 1)
    folder.publish("m", 2)
    folder.remove("m/2/model.safetensors")
    assert ask(folder.open()).version == 1


def test_published_python_model_still_matches_its_manifest_after_serving(folder, ask):
    folder.publish("m", 4)
    assert [ask(folder.open()).scale for _ in range(2)] == [4, 4]


def test_pruned_version_serves_until_it_is_replaced(folder, ask):
    folder.publish("m", 1)
    repo = folder.open()
    folder.publish("m", 2, keep=1)
    assert not (folder / "m/1").exists()
    assert ask(repo).scale == 1
    repo.load("m").result(DEADLINE)
    assert ask(repo).scale == 2

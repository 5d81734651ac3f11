"""The order of an agent chain's hooks, and the folders that agents pass to the next one."""

import shutil
import types

import pytest
from waiting import DEADLINE, eventually

import servecore as sc

LOADED = ["a LOAD", "b LOAD", "c LOAD", "load m/1"]
COMPLETE = ["c LOAD_COMPLETE", "b LOAD_COMPLETE", "a LOAD_COMPLETE"]
FAILED = ["c LOAD_FAIL", "b LOAD_FAIL", "a LOAD_FAIL"]
UNLOADED = [
    *["a UNLOAD", "b UNLOAD", "c UNLOAD"],
    "close m/1",
    *["c UNLOAD_COMPLETE", "b UNLOAD_COMPLETE", "a UNLOAD_COMPLETE"],
]


def chain(*names):
    listed = "".join(
        f'agents {{ name: "{name}" parameters {{ key: "who" value: "{name}" }} }}' for name in names
    )
    return f"model_repository_agents {{ {listed} }} "


@pytest.fixture
def agent_class(probe):
    class Recording(sc.Agent):
        """Reports each hook under its "who" parameter. `move` stands in for the work of LOAD."""

        def __init__(self):
            self.loads, self.move = [], lambda model: None

        def on_load(self, model):
            seen = {name: getattr(model, name) for name in ("name", "config", "location")}
            self.loads.append(types.SimpleNamespace(parameters=dict(model.parameters), **seen))
            self.report(model, "LOAD")
            return self.move(model)

        def on_load_complete(self, model):
            self.report(model, "LOAD_COMPLETE")

        def on_load_fail(self, model):
            self.report(model, "LOAD_FAIL")

        def on_unload(self, model):
            self.report(model, "UNLOAD")

        def on_unload_complete(self, model):
            self.report(model, "UNLOAD_COMPLETE")

        def report(self, model, hook):
            probe(f"{model.parameters['who']} {hook}")

    return Recording


@pytest.fixture
def agents(agent_class):
    return {name: agent_class() for name in "abc"}


@pytest.fixture
def repo(folder, agents, cache):
    """Model "m" has agents a, b and c, and is not yet loaded."""
    folder.add("m", config=chain(*"abc"))
    return folder.open(agents=agents, cache=cache, control="explicit")


@pytest.fixture
def scratches(agents):
    """Have agent a hand on a copy of the model in its scratch folder, and list those folders."""
    scratches = []

    def copy(model):
        scratches.append(model.scratch())
        return shutil.copytree(model.location, model.scratch(), dirs_exist_ok=True)

    agents["a"].move = copy
    return scratches


def test_hooks_run_in_order_and_unload_once(repo, probe):
    repo.load("m").result(DEADLINE)
    assert probe.events == LOADED + COMPLETE
    for unloaded in [repo.unload("m") for _ in range(3)]:
        unloaded.result(DEADLINE)
    repo.close()
    assert probe.events == LOADED + COMPLETE + UNLOADED


def test_closing_the_repository_unloads_the_chain(repo, probe):
    repo.load("m").result(DEADLINE)
    repo.close()
    assert probe.events == LOADED + COMPLETE + UNLOADED


def test_failing_agent_stops_the_chain(repo, probe, load_error):
    probe.fail("b LOAD", "wrong key")
    assert "wrong key" in load_error(repo)
    assert "wrong key" in repo.states("m")[1].reason
    repo.close()
    assert probe.events == ["a LOAD", "b LOAD", "b LOAD_FAIL", "a LOAD_FAIL"]


@pytest.mark.parametrize("failing", [None, "b LOAD_FAIL"])
def test_failing_backend_is_reported_to_every_agent(repo, probe, load_error, failing):
    probe.fail("load m/1", "bad weights")
    probe.fail(failing)
    assert "bad weights" in load_error(repo)
    repo.close()
    assert probe.events == LOADED + FAILED


@pytest.mark.parametrize(
    "failing", ["b LOAD_COMPLETE", "b UNLOAD", "close m/1", "b UNLOAD_COMPLETE"]
)
def test_error_in_a_later_hook_is_logged_and_skips_nothing(repo, probe, scratches, caplog, failing):
    probe.fail(failing, "lost the lease")
    repo.load("m").result(DEADLINE)
    repo.unload("m").result(DEADLINE)
    assert probe.events == LOADED + COMPLETE + UNLOADED
    assert "lost the lease" in caplog.text
    assert not scratches[0].exists()


def test_agent_sees_the_model_and_its_own_parameters(repo, agents, folder):
    repo.load("m").result(DEADLINE)
    (seen,) = agents["b"].loads
    assert (seen.name, seen.location, seen.parameters) == ("m", folder / "m", {"who": "b"})
    assert seen.config["input"][0]["name"] == "x"


def test_agent_needs_no_hooks(folder, ask):
    folder.add("m", config=chain("idle"))
    assert ask(folder.open(agents={"idle": sc.Agent()})).scale == 1


def test_unknown_agent_fails_the_load_by_name(repo, folder, probe, load_error):
    folder.configure("m", chain("a", "notary"))
    assert "notary" in load_error(repo)
    assert probe.events == []


def test_agent_is_found_by_entry_point(folder, probe, agent_class, install_plugin):
    install_plugin("servecore.agents", "plugged", agent_class)
    folder.add("m", config=chain("plugged"))
    folder.open()
    assert probe.events == ["plugged LOAD", "load m/1", "plugged LOAD_COMPLETE"]


def test_reload_runs_a_new_chain_before_the_old_one_ends(repo, probe):
    repo.load("m")
    repo.load("m").result(DEADLINE)
    assert probe.events == 2 * (LOADED + COMPLETE) + UNLOADED


def test_failed_reload_leaves_the_serving_chain_alone(repo, probe, scratches, load_error):
    repo.load("m").result(DEADLINE)
    probe.fail("load m/1")
    load_error(repo)
    assert probe.events == LOADED + COMPLETE + LOADED + FAILED
    assert [scratch.exists() for scratch in scratches] == [True, False]


def test_chain_ends_with_the_last_version_that_it_loaded(repo, folder, probe):
    def events_of_adding(version):
        probe.events.clear()
        folder.add("m", version)
        repo.load("m").result(DEADLINE)
        return probe.events

    folder.configure("m", chain("a") + "version_policy { latest { num_versions: 2 } }")
    assert events_of_adding(2) == ["a LOAD", "load m/1", "load m/2", "a LOAD_COMPLETE"]
    assert events_of_adding(3) == ["a LOAD", "load m/3", "a LOAD_COMPLETE", "close m/1"]
    assert events_of_adding(4)[3:] == ["a UNLOAD", "close m/2", "a UNLOAD_COMPLETE"]


def test_unloading_several_versions_runs_the_hooks_once_around_the_last(repo, folder, probe):
    folder.add("m", 2, config=chain("a") + "version_policy { all {} }")
    repo.load("m").result(DEADLINE)
    probe.events.clear()
    repo.unload("m").result(DEADLINE)
    first, unload, last, complete = probe.events
    assert (unload, complete) == ("a UNLOAD", "a UNLOAD_COMPLETE")
    assert {first, last} == {"close m/1", "close m/2"}


def test_load_that_fails_halfway_finalises_its_versions_without_unload(
    repo, folder, probe, load_error
):
    folder.add("m", 2, config=chain("a") + "version_policy { all {} }")
    probe.fail("load m/2")
    load_error(repo)
    assert probe.events == ["a LOAD", "load m/1", "load m/2", "close m/1", "a LOAD_FAIL"]


def test_manifest_is_checked_before_agents_run(repo, folder, probe, load_error):
    folder.remove("m/1")
    folder.corrupt("m", folder.publish("m", 1))
    load_error(repo)
    assert probe.events == []


def test_version_that_arrives_while_agents_run_is_not_served_unchecked(repo, folder, probe, ready):
    probe.on("b LOAD", lambda: folder.corrupt("m", folder.publish("m", 2)))
    repo.load("m").result(DEADLINE)
    assert ready(repo) == [1]


def test_published_version_that_is_damaged_while_agents_run_is_not_served(
    repo, folder, probe, ready, load_error
):
    folder.remove("m/1")
    version = folder.publish("m", 1)
    probe.on("b LOAD", lambda: folder.corrupt("m", version))
    assert "model.safetensors" in load_error(repo)
    assert ready(repo) == []


def test_next_agent_and_the_backend_see_the_new_location(repo, agents, folder, ask):
    elsewhere = folder.add(".elsewhere", scale=6).parent
    agents["a"].move = lambda model: str(elsewhere)
    repo.load("m").result(DEADLINE)
    locations = [agents[name].loads[0].location for name in "abc"]
    assert locations == [folder / "m", elsewhere, elsewhere]
    assert ask(repo).scale == 6
    repo.unload("m").result(DEADLINE)
    assert (elsewhere / "1/model.py").exists()


def test_config_in_the_new_location_is_used(repo, agents, folder):
    folder.add(".elsewhere", config="max_batch_size: 32")
    agents["c"].move = lambda model: folder / ".elsewhere"
    repo.load("m").result(DEADLINE)
    assert repo.config("m")["max_batch_size"] == 32


def test_location_that_does_not_exist_fails_the_load(repo, agents, folder, probe, load_error):
    agents["a"].move = lambda model: folder / "nowhere"
    assert "nowhere" in load_error(repo)
    assert probe.events[-1] == "a LOAD_FAIL"


def test_agent_may_rewrite_a_published_version(repo, folder, agents, scratches, ask):
    folder.remove("m/1")
    folder.publish("m", 1)
    tuned = folder.add(".tuned", scale=4) / "model.safetensors"
    agents["b"].move = lambda model: tuned.replace(model.location / "1" / tuned.name).parents[1]
    repo.load("m").result(DEADLINE)
    assert ask(repo).scale == 4


def test_scratch_is_private_to_one_agent(repo, agents, scratches, folder):
    agents["b"].move = lambda model: scratches.append(model.scratch())
    repo.load("m").result(DEADLINE)
    first, second = scratches
    assert first != second
    assert list(second.iterdir()) == []
    assert not first.is_relative_to(folder.root)


def test_scratch_stays_private_when_a_public_folder_is_copied_over_it(repo, scratches, folder):
    (folder / "m").chmod(0o755)
    repo.load("m").result(DEADLINE)
    assert any(path.stat().st_mode & 0o077 == 0 for path in (scratches[0], scratches[0].parent))


def test_scratch_lasts_until_the_model_is_finalised(repo, probe, scratches):
    repo.load("m").result(DEADLINE)
    pause = probe.pause_at("close m/1")
    with repo.acquire("m"):
        unloaded = repo.unload("m")
        eventually(lambda: repo.state("m", 1) is sc.ModelState.UNLOADING)
    pause.wait_until_reached()
    assert (scratches[0] / "1/model.py").exists()
    pause.resume()
    unloaded.result(DEADLINE)
    assert not scratches[0].exists()


def test_scratch_is_removed_when_a_later_agent_fails(repo, probe, scratches, load_error):
    probe.fail("c LOAD")
    load_error(repo)
    assert not scratches[0].exists()


def test_cache_identity_is_of_the_files_after_the_last_agent(folder, agents, cache, ask):
    folder.add("m", config=chain("a") + "response_cache { enable: true }")
    repos = []
    for number, scale in enumerate([2, 2, 3]):
        location = folder.add(f".place{number}", scale=scale).parent
        agents["a"].move = lambda model, location=location: location
        repos.append(folder.open(agents=agents, cache=cache))
    answers = [(answer.scale, answer.cached) for answer in map(ask, repos)]
    assert answers == [(2, False), (2, True), (3, False)]


def test_polling_an_idle_model_runs_no_agent(folder, agents, scratches, wait_for_polls):
    folder.add("m", config=chain("a"))
    wait_for_polls(folder.open(agents=agents, control="poll", poll_seconds=0.01))
    assert len(scratches) == 1


def test_agent_that_works_in_place_does_not_keep_polling_busy(folder, agents, ask, wait_for_polls):
    def unpack(model):
        (model.location / "1/unpacked.txt").write_text("always the same")

    agents["a"].move = unpack
    folder.add("m", config=chain("a"))
    repo = folder.open(agents=agents, control="poll", poll_seconds=0.01)
    for _ in range(3):
        wait_for_polls(repo)
    assert ask(repo).scale == 1
    assert len(agents["a"].loads) <= 2

"""A model's answers may outlive the process only if its identity covers all that it reads."""

import contextlib
import os
import uuid

import pytest
from disk_caches import open_cache
from waiting import eventually

import servecore as sc
from servecore.cache.shared.segment import temporary_name
from servecore.cache.tiers.disk.storage import Storage
from servecore.cache.tiers.redis import invalidation_state

CACHED = "response_cache { enable: true }\n"
READS_OUTSIDE = """
import os, pathlib
import triton_python_backend_utils as pb_utils

class TritonPythonModel:
    def initialize(self, args):
        weights = pathlib.Path(os.environ["ROOT"], "w/scale").read_text()
        self.scale = int(os.environ["SCALE"]) * int(weights)

    def execute(self, requests):
        x = pb_utils.get_input_tensor_by_name(requests[0], "x").as_numpy()
        return [pb_utils.InferenceResponse([pb_utils.Tensor("y", x * self.scale)])]
"""
ENSEMBLE = """platform: "ensemble" ensemble_scheduling { step { model_name: "m" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "y" value: "y" } } }"""


def depends_on(text):
    return f'parameters {{ key: "servecore.depends_on" value {{ string_value: "{text}" }} }}'


@pytest.fixture
def weights(folder, tmp_path, monkeypatch):
    """The file that model "m" reads. Its answer is that number times $SCALE."""
    folder.write("m/1/model.py", READS_OUTSIDE)
    folder.configure("e", CACHED + ENSEMBLE)
    (folder / "e/1").mkdir()
    monkeypatch.setenv("ROOT", str(tmp_path))
    monkeypatch.setenv("SCALE", "2")
    (tmp_path / "w").mkdir()
    (path := tmp_path / "w/scale").write_text("1")
    return path


@pytest.fixture
def restart(folder, tmp_path, ask):
    """Start a server, ask one model, and return the scale and whether it was cached."""

    def restart(name="m", *, loads=0):
        control = "explicit" if loads else "none"
        with (
            open_cache(tmp_path / "disk") as cache,
            sc.Repository(folder.root, cache=cache, control=control) as repo,
        ):
            for _ in range(loads):
                repo.load(name).result()
            answer = ask(repo, name)
        return answer.scale, answer.cached

    return restart


@pytest.fixture
def open_shared(stack):
    def open_shared(name=None, **options):
        name = name or f"test-{uuid.uuid4().hex}"
        stack.callback(sc.Cache.unlink, name)
        return stack.enter_context(sc.Cache("1MiB", shared=name, **options))

    return open_shared


@pytest.fixture
def remote(stack):
    """A Redis server, and the options of a cache that uses it."""
    from redis_servers import Server

    server = stack.enter_context(Server())
    return server, {"remote": sc.Redis(server.url), "secret": "s" * 16}


@pytest.mark.parametrize("kind", ["redis", "shared"])
def test_a_python_model_that_states_nothing_is_warned_of_once(folder, open_shared, request, kind):
    folder.add("m", config=CACHED)
    if kind == "redis":
        cache = sc.Cache("1MiB", **request.getfixturevalue("remote")[1])
    else:
        cache = open_shared()
    with cache, pytest.warns(sc.ConfigWarning, match="stale.*servecore.depends_on") as caught:
        folder.open(cache=cache).load("m").result()
    assert len(caught) == 1


def test_a_cached_ensemble_is_warned_of_for_its_uncached_member(folder, weights, open_shared):
    folder.configure("m")
    with pytest.warns(sc.ConfigWarning, match="'e': a member's code.*servecore.depends_on"):
        folder.open(cache=open_shared())


@pytest.mark.parametrize(
    ("config", "is_temporary"), [(CACHED, True), (CACHED + depends_on(""), False), ("", False)]
)
def test_no_warning_if_no_answer_can_be_stale(folder, open_shared, recwarn, config, is_temporary):
    folder.add("m", config=config)
    repo = folder.open(cache=open_shared(temporary_name() if is_temporary else None))
    assert repo.state("m") is sc.ModelState.READY
    assert not [each for each in recwarn if each.category is sc.ConfigWarning]


@pytest.mark.parametrize("name", ["m", "e"])
def test_a_python_model_that_states_nothing_stays_off_the_disk(folder, weights, restart, name):
    folder.configure("m", CACHED)
    for scale in (2, 2, 3):
        os.environ["SCALE"] = str(scale)
        with pytest.warns(sc.ConfigWarning, match="not kept on the disk.*servecore.depends_on"):
            assert restart(name) == (scale, False)


@pytest.mark.parametrize("name", ["m", "e"])
@pytest.mark.parametrize("listed", ["$SCALE, $ROOT/w/scale", "../../w ,${SCALE},"])
def test_listed_files_and_variables_are_part_of_the_identity(
    folder, weights, restart, name, listed
):
    folder.configure("m", CACHED + depends_on(listed))
    assert [restart(name), restart(name)] == [(2, False), (2, True)]
    os.environ["SCALE"] = "3"
    assert restart(name) == (3, False)
    weights.write_text("5")
    assert [restart(name), restart(name, loads=1)] == [(15, False), (15, True)]


@pytest.mark.parametrize("kind", ["onnx", "python"])
def test_only_a_reload_invalidates_a_complete_identity(folder, restart, kind, caplog):
    folder.add("m", scale=2, kind=kind, config=CACHED + depends_on("") * (kind == "python"))
    assert [restart(loads=n)[1] for n in (1, 1, 0, 2)] == [False, True, True, False]
    assert not caplog.records


def test_the_parameter_is_not_logged_as_one_that_the_backend_ignores(folder, restart, caplog):
    folder.add("m", scale=2, kind="onnx", config=CACHED + depends_on("$HOME"))
    assert (restart(), caplog.records) == ((2, False), [])


def test_a_listed_path_that_is_missing_fails_the_load(folder):
    folder.add("m", config=depends_on("/no/such/weights"))
    assert "lists '/no/such/weights', but" in folder.open().failures()["m"]


def test_a_listed_file_that_changes_during_the_load_fails_it(folder, probe, tmp_path):
    (path := tmp_path / "weights").write_text("old")
    folder.add("m", config=depends_on(path))
    pause, repo = probe.pause_at("load m/1"), folder.open(control="explicit")
    loading = repo.load("m")
    pause.wait_until_reached()
    path.write_text("newer")
    pause.resume()
    with pytest.raises(sc.ModelUnavailable, match="weights changed during the load"):
        loading.result()


def test_a_failing_disk_does_not_fail_a_reload(folder, tmp_path, ask, monkeypatch):
    def fail(*arguments):
        raise sc.DiskError("full")

    folder.add("m", scale=2, kind="onnx", config=CACHED)
    with contextlib.closing(open_cache(tmp_path / "disk")) as cache:
        repo = folder.open(cache=cache)
        assert ask(repo).scale == 2 and cache.flush()
        monkeypatch.setattr(Storage, "append", fail)
        repo.load("m").result()
        assert [ask(repo).cached for _ in range(2)] == [False, True]


def test_a_reload_while_redis_is_down_goes_on_caching(folder, remote, stack, ask):
    server, options = remote
    folder.add("m", kind="onnx", config=CACHED)
    repo = folder.open(cache=stack.enter_context(sc.Cache("1MiB", **options)))
    with server.dead():
        repo.load("m").result()
        assert [ask(repo).cached for _ in range(2)] == [False, True]


def test_a_reload_whose_invalidation_times_out_changes_nothing(
    folder, remote, open_shared, ask, load_error, monkeypatch
):
    name, options = f"test-{uuid.uuid4().hex}", remote[1]
    folder.add("m", kind="onnx", config=CACHED)
    repo = folder.open(cache=open_shared(name, **options))
    folder.configure("m", CACHED + "version_policy { all {} }")
    folder.add("m", kind="onnx", scale=5)
    stopped = open_shared(name, **options)  # stands for a process that stopped with the lock held
    with stopped._tiers.redis.tracker.local_change(), monkeypatch.context() as patch:
        patch.setattr(invalidation_state, "_LOCK_TIMEOUT_SECONDS", 0.01)
        assert "TimeoutError" in load_error(repo)
    eventually(lambda: ask(repo).cached)
    assert ask(repo).scale == 1
    assert "version_policy" not in repo.config("m")

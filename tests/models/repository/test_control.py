"""Starting, controlling and closing a repository, and its view of the lifecycle."""

import asyncio
import gc
import warnings
import weakref

import numpy as np
import pytest
from waiting import DEADLINE, eventually

import servecore as sc

REQUEST = {"x": np.array([1, 2], np.float32)}


@pytest.mark.parametrize(
    ("options", "loaded"),
    [
        ({}, ["a", "b"]),
        ({"control": "poll"}, ["a", "b"]),
        ({"control": "explicit"}, []),
        ({"control": "explicit", "load_models": ["b"]}, ["b"]),
        ({"control": "explicit", "load_models": ["*"]}, ["a", "b"]),
        ({"control": "explicit", "load_models": "*"}, ["a", "b"]),
    ],
)
def test_control_mode_decides_what_is_ready_on_entry(folder, options, loaded):
    folder.add("a", kind="onnx")
    folder.add("b")
    assert sorted(folder.open(**options).live_states(strict=True)) == loaded


@pytest.mark.parametrize("control", ["none", "poll", "explicit"])
def test_load_and_unload_work_in_every_mode(folder, ask, control):
    repo = folder.open(control=control)
    folder.add("m", scale=3)
    repo.load("m").result(DEADLINE)
    assert ask(repo).scale == 3
    repo.unload("m").result(DEADLINE)
    with pytest.raises(sc.ModelUnavailable):
        ask(repo)


@pytest.mark.parametrize(
    ("option", "value"), [("control", "auto"), ("poll_seconds", 0), ("load_threads", 0)]
)
def test_bad_option_is_named(folder, option, value):
    with pytest.raises(ValueError, match=option):
        folder.open(**{"control": "poll", option: value})


def test_missing_repository_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"), sc.Repository(tmp_path / "nowhere"):
        pass


def test_relative_path_survives_a_change_of_directory(folder, ask, monkeypatch):
    folder.add("m")
    monkeypatch.chdir(folder.root.parent)
    with sc.Repository(folder.root.name, control="explicit") as repo:
        monkeypatch.chdir(folder / "m")
        repo.load("m").result(DEADLINE)
        assert ask(repo).scale == 1


@pytest.mark.parametrize(
    ("path", "content", "reason"),
    [
        ("broken/1/model.py", "raise OSError('no licence')", "no licence"),
        ("broken/config.pbtxt", "max_bacth_size: 1", "max_bacth_size"),
    ],
)
def test_start_up_failure_is_reported_and_spares_other_models(
    folder, ask, caplog, path, content, reason
):
    folder.add("broken")
    folder.add("m")
    folder.write(path, content)
    repo = folder.open()
    assert ask(repo).scale == 1
    (record,) = repo.states()["broken"].values()
    assert record.state is sc.ModelState.UNAVAILABLE
    assert reason in record.reason
    assert any(reason in r.getMessage() and r.name.startswith("servecore") for r in caplog.records)


@pytest.mark.parametrize("control", ["none", "poll"])
def test_failed_start_up_load_keeps_nothing_alive(folder, probe, caplog, control):
    def run_out_of_memory():
        weights = np.ones(8)
        watchers.append(weakref.ref(weights))
        raise MemoryError

    def is_freed():
        gc.collect()
        return watchers[0]() is None

    watchers = []
    caplog.set_level("CRITICAL", "servecore")  # Captured records would keep the error.
    folder.add("m")
    probe.on("load m/1", run_out_of_memory)
    folder.open(control=control, poll_seconds=0.01)
    eventually(is_freed)


def test_start_up_loads_run_in_parallel(folder, probe, threads):
    for name in "ab":
        folder.add(name)
    pauses = [probe.pause_at("load a/1"), probe.pause_at("load b/1")]
    opened = threads.start(folder.open, load_threads=2)
    for pause in pauses:
        pause.wait_until_reached()
    assert not opened.done()
    probe.resume_all()
    opened.result()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ("sequence_batching {}", "sequence_batching"),
        ("model_transaction_policy { decoupled: true }", "decoupled"),
        ('ensemble_scheduling { step { model_name: "a" } }', "ensemble"),
        ('backend: "abacus"', "abacus"),
        ('name: "someone_else"', "someone_else"),
    ],
)
def test_unsupported_config_fails_the_load_by_name(folder, probe, load_error, config, named):
    folder.add("m", config=config)
    assert named in load_error(folder.open())
    assert probe.events == []


def test_ignored_field_warns_once_for_each_model(folder, ask):
    for name in "first", "second":
        folder.add(
            name, config='cc_model_filenames { key: "7.5" value: "a" } version_policy { all {} }'
        )
        folder.add(name, 2)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        repo = folder.open()
        repo.load("first").result(DEADLINE)
    assert [warning.category for warning in caught] == [sc.ConfigWarning] * 2
    for name in "first", "second":
        (message,) = (str(w.message) for w in caught if name in str(w.message))
        assert "cc_model_filenames" in message
        assert ask(repo, name).scale == 2


def test_effective_config_is_completed_from_the_model_file(folder):
    folder.add("m", kind="onnx")
    repo = folder.open()
    repo.config("m")["input"].clear()
    config = repo.config("m", 1)
    assert (config["name"], config["backend"]) == ("m", "onnxruntime")
    assert [(x["name"], x["data_type"]) for x in config["input"]] == [("x", "TYPE_FP32")]


def test_acquired_version_answers_through_a_swap(folder, probe, ask):
    folder.add("m", 1)
    repo = folder.open()
    with repo.acquire("m") as model:
        folder.add("m", 2)
        repo.load("m").result(DEADLINE)
        assert ask(repo).version == 2
        result = model.infer(REQUEST)
        assert (model.version, result.version, result["y"].tolist()) == (1, 1, [1, 2])
        assert repo.inflight() == {("m", 1): 1}
    eventually(lambda: probe.count("close m/1") == 1)


def test_inference_does_not_wait_on_a_load(folder, probe, ask):
    folder.add("m", 1)
    repo = folder.open(load_threads=1)
    folder.add("m", 2)
    pause = probe.pause_at("load m/2")
    repo.load("m")
    pause.wait_until_reached()
    assert ask(repo).scale == 1
    assert asyncio.run(repo.ainfer("m", REQUEST)).version == 1


@pytest.fixture
def busy(folder, probe, ask, threads):
    """A repository with one request paused in its model, the pause, and that request's future."""
    folder.add("m", scale=3)
    repo, pause = folder.open(), probe.pause_at("infer m/1")
    request = threads.start(ask, repo)
    pause.wait_until_reached()
    return repo, pause, request


def test_unload_lets_running_and_queued_requests_finish(busy, probe, ask, threads):
    repo, pause, running = busy
    queued = threads.start(ask, repo)
    eventually(lambda: repo.inflight() == {("m", 1): 2})
    unloaded = repo.unload("m")
    eventually(lambda: repo.state("m", 1) is sc.ModelState.UNLOADING)
    pause.resume()
    unloaded.result(DEADLINE)
    assert running.result().scale == queued.result().scale == 3
    assert probe.events == ["load m/1", "infer m/1", "infer m/1", "close m/1"]


def test_stop_refuses_only_new_requests(busy, ask):
    repo, pause, running = busy
    repo.stop()
    with pytest.raises(sc.ModelUnavailable):
        ask(repo)
    pause.resume()
    assert running.result().scale == 3


def test_request_that_outlasts_close_is_named_and_answered(busy, probe):
    repo, pause, running = busy
    with pytest.raises(TimeoutError, match=r"\bm\b.*1"):
        repo.close(timeout=0)
    pause.resume()
    assert running.result().scale == 3
    eventually(lambda: probe.count("close m/1") == 1)


def test_leaving_the_block_finalises_every_model(folder, probe, ask):
    folder.add("m")
    with sc.Repository(folder.root) as repo:
        pass
    assert probe.events == ["load m/1", "close m/1"]
    with pytest.raises(sc.ModelUnavailable):
        ask(repo)


@pytest.fixture(params=["", "response_cache { enable: true }"], ids=["uncached", "cached"])
def either_repo(request, folder, cache):
    folder.add("m", scale=3, config=request.param)
    return folder.open(cache=cache)


def test_ainfer_leaves_the_event_loop_free(either_repo, probe):
    async def main():
        pause = probe.pause_at("infer m/1")
        task = asyncio.ensure_future(either_repo.ainfer("m", REQUEST, version=1, outputs=["y"]))
        await asyncio.to_thread(pause.wait_until_reached)
        assert not task.done()
        pause.resume()
        return await task

    result = asyncio.run(main())
    assert (result["y"].tolist(), result.version, result.cached) == ([3, 6], 1, False)
    assert either_repo.inflight() == {}


def test_ainfer_raises_what_infer_would(either_repo):
    with pytest.raises(sc.InvalidRequest, match="stray"):
        asyncio.run(either_repo.ainfer("m", REQUEST | {"stray": REQUEST["x"]}))
    assert either_repo.inflight() == {}


def test_cancelled_ainfer_holds_the_model_until_it_stops_running(either_repo, probe):
    async def main():
        pause = probe.pause_at("infer m/1")
        task = asyncio.ensure_future(either_repo.ainfer("m", REQUEST))
        await asyncio.to_thread(pause.wait_until_reached)
        task.cancel()
        await asyncio.wait([task], timeout=DEADLINE)
        assert either_repo.inflight() == {("m", 1): 1}
        unloaded = either_repo.unload("m")
        pause.resume()
        await asyncio.to_thread(unloaded.result, DEADLINE)

    asyncio.run(main())
    assert probe.count("close m/1") == 1

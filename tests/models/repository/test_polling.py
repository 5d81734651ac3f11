"""A polled repository follows its folder, and only its folder's settled changes."""

import itertools
import os
import shutil
import time

import pytest
from waiting import DEADLINE

import servecore as sc

PERIOD = 0.01


@pytest.fixture
def repo(folder):
    folder.add("m", config="")
    return folder.open(control="poll", poll_seconds=PERIOD)


@pytest.mark.parametrize("kind", ["onnx", "python"])
def test_new_model_is_loaded(repo, folder, ask, ready, eventually, kind):
    folder.add("new", scale=4, kind=kind)
    eventually(lambda: ready(repo, "new"))
    assert ask(repo, "new").scale == 4


def test_new_version_takes_over_and_deleting_it_rolls_back(repo, folder, ask, eventually):
    folder.add("m", 2)
    eventually(lambda: ask(repo).scale == 2)
    folder.remove("m/2")
    eventually(lambda: ask(repo).scale == 1)


def test_new_weights_under_the_same_number_replace_cached_answers(folder, cache, ask, eventually):
    folder.add("m", kind="onnx", config="response_cache { enable: true }")
    repo = folder.open(cache=cache, control="poll", poll_seconds=PERIOD)
    assert ask(repo).scale == 1
    folder.add("m", scale=8, kind="onnx")
    eventually(lambda: ask(repo).scale == 8)


def test_config_change_is_applied(repo, folder, eventually):
    folder.configure("m", "max_batch_size: 16")
    eventually(lambda: repo.config("m").get("max_batch_size") == 16)


def test_shared_file_change_reloads(repo, folder, probe, eventually):
    folder.write("m/vocabulary.txt", "new")
    eventually(lambda: probe.count("load m/1") == 2)


def test_model_whose_folder_is_gone_is_unloaded_until_it_returns(repo, folder, ready, eventually):
    aside = (folder / "m").rename(folder / ".aside")
    eventually(lambda: repo.state("m", 1) is sc.ModelState.UNAVAILABLE)
    aside.rename(folder / "m")
    eventually(lambda: ready(repo) == [1])


def test_idle_repository_is_never_reloaded(repo, folder, probe, ask, let_polls_pass):
    ask(repo)
    folder.write("m/1/__pycache__/model.pyc", "")
    folder.write("m/.staging/model.py", "")
    let_polls_pass(repo)
    assert probe.seen("load m") == ["load m/1"]


def test_change_to_a_version_that_is_not_served_reloads_nothing(
    repo, folder, probe, let_polls_pass
):
    folder.add("m", 2)
    repo.load("m").result(DEADLINE)
    let_polls_pass(repo)
    folder.remove("m/1")
    let_polls_pass(repo)
    assert probe.seen("load m") == ["load m/1", "load m/2"]


def test_unloaded_model_is_not_brought_back_while_unchanged(repo, ready, let_polls_pass):
    repo.unload("m").result(DEADLINE)
    let_polls_pass(repo)
    assert ready(repo) == []


@pytest.mark.parametrize("control", ["none", "explicit"])
def test_other_modes_do_not_poll(repo, folder, ready, let_polls_pass, control):
    unpolled = folder.open(control=control, poll_seconds=PERIOD)
    let_polls_pass(repo)
    assert ready(unpolled, "clock") == []


def test_broken_version_is_tried_once_and_again_when_mended(
    repo, folder, probe, ask, eventually, let_polls_pass
):
    probe.fail("load m/2")
    folder.add("m", 2)
    eventually(lambda: repo.state("m", 2) is sc.ModelState.UNAVAILABLE)
    let_polls_pass(repo)
    assert (ask(repo).scale, probe.count("load m/2")) == (1, 1)
    folder.add("m", 2, scale=6)
    eventually(lambda: ask(repo).scale == 6)


def test_polling_carries_on_past_broken_models(repo, folder, ask, let_polls_pass):
    folder.write("m/config.pbtxt", b"\xff not a config")
    folder.write("a_empty/1/notes.txt", "")
    folder.add("a_loop")
    (folder / "a_loop/1/loop").symlink_to(folder / "a_loop")
    (folder / "a_loop/1/dangling").symlink_to("nowhere")
    os.mkfifo(folder / "a_loop/pipe")
    let_polls_pass(repo)
    assert ask(repo).scale == 1


def test_slow_load_does_not_hold_up_other_models(repo, folder, probe, let_polls_pass):
    gate = probe.hold("load m/2")
    folder.add("m", 2)
    gate.wait_until_reached()
    let_polls_pass(repo)
    gate.open()
    let_polls_pass(repo)
    assert probe.count("load m/2") == 1


def test_change_during_a_load_is_picked_up_afterwards(repo, folder, probe, ask, eventually):
    probe.on("load m/2", lambda: folder.add("m", 2, scale=9))
    folder.add("m", 2)
    eventually(lambda: ask(repo).scale == 9)


def test_unreadable_repository_goes_on_serving(
    repo, folder, probe, ask, caplog, eventually, let_polls_pass
):
    aside = folder.root.rename(folder.root.with_name("aside"))
    eventually(lambda: str(folder.root) in caplog.text)
    time.sleep(10 * PERIOD)  # Nothing shows a poll while there is no folder to change.
    assert ask(repo).scale == 1
    aside.rename(folder.root)
    let_polls_pass(repo)
    assert (probe.count("load m/1"), probe.count("close m/1")) == (1, 0)


def test_version_is_not_loaded_while_it_is_being_written(folder, probe, ask, eventually):
    period, times = 0.05, []
    folder.add("m")
    repo = folder.open(control="poll", poll_seconds=period)
    times.append(time.monotonic())
    with (folder.add("m", 2) / "large.bin").open("wb", buffering=0) as file:
        while times[-1] < times[0] + 8 * period:
            file.write(b"more")
            times.append(time.monotonic())
            time.sleep(period / 25)
        loads = probe.count("load m/2")
        times.append(time.monotonic())
    # A writer that the scheduler kept waiting really had stopped changing the folder.
    stalled = max(b - a for a, b in itertools.pairwise(times)) > period / 2
    assert loads == 0 or stalled
    eventually(lambda: ask(repo).scale == 2)


def test_version_with_a_manifest_does_not_wait(folder, probe, eventually):
    for name in "a", "z":
        folder.add(name)
    folder.publish("published", 1)
    prepared = folder.root.rename(folder.root.with_name("prepared"))
    folder.root.mkdir()
    folder.open(control="poll", poll_seconds=PERIOD, load_threads=1)
    prepared.rename(folder.root)
    eventually(lambda: len(probe.events) == 3)
    assert probe.events[0] == "load published/1"


def test_half_copied_published_version_is_served_once_whole(repo, folder, probe, ask, eventually):
    folder.publish("source", 7)
    staged = shutil.copytree(folder / "source/1", folder / "m/.copy")
    (staged / "model.safetensors").write_bytes(b"half")
    staged.rename(folder / "m/2")
    eventually(lambda: repo.state("m", 2) is sc.ModelState.UNAVAILABLE)
    assert (ask(repo).scale, probe.count("load m/1")) == (1, 1)
    shutil.copy(folder / "source/1/model.safetensors", folder / "m/2")
    eventually(lambda: ask(repo).scale == 7)


def test_closing_does_not_wait_for_the_next_poll(folder, threads):
    threads.start(folder.open(control="poll", poll_seconds=3600).close).result(DEADLINE)


def test_model_loaded_by_hand_is_unloaded_when_its_folder_goes(folder, eventually):
    repo = folder.open(control="poll", poll_seconds=0.1)
    folder.add("m")
    repo.load("m").result(DEADLINE)
    folder.remove("m")
    eventually(lambda: not repo.live_states())


def test_old_version_that_never_settles_does_not_hold_up_a_new_one(folder, eventually):
    folder.add("m", 1)
    folder.add("m", 2)
    repo = folder.open(control="poll", poll_seconds=0.1)
    version, writes = folder.publish("m", 3), itertools.count()

    def write_and_check():
        folder.write("m/1/log", "x" * next(writes))
        return repo.state("m", version) is sc.ModelState.READY

    eventually(write_and_check)


@pytest.mark.parametrize("event", ["load m/2", "close m/2"])
@pytest.mark.parametrize("path", ["m/2/log", "m/log"])
def test_model_that_writes_into_its_folder_is_not_reloaded_for_ever(
    repo, folder, probe, ask, caplog, eventually, let_polls_pass, event, path
):
    def write():
        probe.on(event, write)
        folder.write(path, "x" * len(probe.events))

    probe.on(event, write)
    folder.add("m", 2)
    if event.startswith("close"):
        eventually(lambda: ask(repo).version == 2)
        folder.write("m/vocabulary.txt", "new")
    eventually(lambda: f"seems to write {path[2:]}" in caplog.text)
    loads = probe.count("load m/2")
    let_polls_pass(repo)
    assert probe.count("load m/2") == loads <= 4
    folder.add("m", 3)
    eventually(lambda: ask(repo).scale == 3)

"""A polled repository applies changes to its folder, once they have settled."""

import os
import shutil
import threading

import pytest
from waiting import DEADLINE, eventually

import servecore as sc
from servecore.models.repository import polling

PERIOD = 0.01


class Polls:
    """Orders a test's actions against polls, so that no test depends on how long a poll takes."""

    def __init__(self):
        self.count = 0
        self.before_each = lambda: None  # runs on the polling thread
        self.paused = threading.Lock()  # No poll starts while a test holds it.

    def begin(self):
        with self.paused:
            self.count += 1
            self.before_each()

    def wait(self, count):
        """Return once `count` more polls have run from start to end."""
        target = self.count + count + 1
        eventually(lambda: self.count >= target)


@pytest.fixture
def polls(monkeypatch):
    polls, model_names = Polls(), polling.model_names

    def begin_poll(root):  # Every poll starts by listing the repository.
        polls.begin()
        return model_names(root)

    monkeypatch.setattr(polling, "model_names", begin_poll)
    return polls


def append_to(path):
    with path.open("ab") as file:
        file.write(b"more")


@pytest.fixture
def repo(folder):
    folder.add("m", config="")
    return folder.open(control="poll", poll_seconds=PERIOD)


@pytest.mark.parametrize("kind", ["onnx", "python"])
def test_new_model_is_loaded(repo, folder, ask, ready, kind):
    folder.add("new", scale=4, kind=kind)
    eventually(lambda: ready(repo, "new"))
    assert ask(repo, "new").scale == 4


def test_new_version_takes_over_and_deleting_it_rolls_back(repo, folder, ask):
    folder.add("m", 2)
    eventually(lambda: ask(repo).scale == 2)
    folder.remove("m/2")
    eventually(lambda: ask(repo).scale == 1)


def test_new_weights_under_the_same_number_replace_cached_answers(folder, cache, ask):
    folder.add("m", kind="onnx", config="response_cache { enable: true }")
    repo = folder.open(cache=cache, control="poll", poll_seconds=PERIOD)
    assert ask(repo).scale == 1
    folder.add("m", scale=8, kind="onnx")
    eventually(lambda: ask(repo).scale == 8)


def test_config_change_is_applied(repo, folder):
    folder.configure("m", "max_batch_size: 16")
    eventually(lambda: repo.config("m").get("max_batch_size") == 16)


def test_shared_file_change_reloads(repo, folder, probe):
    folder.write("m/vocabulary.txt", "new")
    eventually(lambda: probe.count("load m/1") == 2)


def test_model_whose_folder_is_gone_is_unloaded_until_it_returns(repo, folder, ready):
    aside = (folder / "m").rename(folder / ".aside")
    eventually(lambda: repo.state("m", 1) is sc.ModelState.UNAVAILABLE)
    aside.rename(folder / "m")
    eventually(lambda: ready(repo) == [1])


def test_idle_repository_is_never_reloaded(repo, folder, probe, ask, wait_for_polls):
    ask(repo)
    folder.write("m/1/__pycache__/model.pyc", "")
    folder.write("m/.staging/model.py", "")
    wait_for_polls(repo)
    assert probe.seen("load m") == ["load m/1"]


def test_change_to_a_version_that_is_not_served_reloads_nothing(
    repo, folder, probe, polls, wait_for_polls
):
    polls.wait(1)
    with polls.paused:  # If a poll loaded version 2 first, `load` would load it again.
        folder.add("m", 2)
        repo.load("m").result(DEADLINE)
    wait_for_polls(repo)
    folder.remove("m/1")
    wait_for_polls(repo)
    assert probe.seen("load m") == ["load m/1", "load m/2"]


def test_unloaded_model_is_not_brought_back_while_unchanged(repo, ready, wait_for_polls):
    repo.unload("m").result(DEADLINE)
    wait_for_polls(repo)
    assert ready(repo) == []


@pytest.mark.parametrize("control", ["none", "explicit"])
def test_other_modes_do_not_poll(repo, folder, ready, wait_for_polls, control):
    unpolled = folder.open(control=control, poll_seconds=PERIOD)
    wait_for_polls(repo)
    assert ready(unpolled, "clock") == []


def test_broken_version_is_tried_once_and_again_when_fixed(
    repo, folder, probe, ask, wait_for_polls
):
    probe.fail("load m/2")
    folder.add("m", 2)
    eventually(lambda: repo.state("m", 2) is sc.ModelState.UNAVAILABLE)
    wait_for_polls(repo)
    assert (ask(repo).scale, probe.count("load m/2")) == (1, 1)
    folder.add("m", 2, scale=6)
    eventually(lambda: ask(repo).scale == 6)


def test_polling_carries_on_past_broken_models(repo, folder, ask, wait_for_polls):
    folder.write("m/config.pbtxt", b"\xff not a config")
    folder.write("a_empty/1/notes.txt", "")
    folder.add("a_loop")
    (folder / "a_loop/1/loop").symlink_to(folder / "a_loop")
    (folder / "a_loop/1/dangling").symlink_to("nowhere")
    os.mkfifo(folder / "a_loop/pipe")
    wait_for_polls(repo)
    assert ask(repo).scale == 1


def test_slow_load_does_not_hold_up_other_models(repo, folder, probe, wait_for_polls):
    pause = probe.pause_at("load m/2")
    folder.add("m", 2)
    pause.wait_until_reached()
    wait_for_polls(repo)
    pause.resume()
    wait_for_polls(repo)
    assert probe.count("load m/2") == 1


def test_change_during_a_load_is_picked_up_afterwards(repo, folder, probe, ask):
    probe.on("load m/2", lambda: folder.add("m", 2, scale=9))
    folder.add("m", 2)
    eventually(lambda: ask(repo).scale == 9)


def test_unreadable_repository_goes_on_serving(
    repo, folder, probe, ask, caplog, polls, wait_for_polls
):
    aside = folder.root.rename(folder.root.with_name("aside"))
    eventually(lambda: str(folder.root) in caplog.text)
    polls.wait(4)
    assert ask(repo).scale == 1
    aside.rename(folder.root)
    wait_for_polls(repo)
    assert (probe.count("load m/1"), probe.count("close m/1")) == (1, 0)


def test_version_is_not_loaded_while_it_is_being_written(
    repo, folder, probe, ask, polls, wait_for_polls
):
    polls.wait(1)
    with polls.paused:
        large = folder.add("m", 2) / "large.bin"
        polls.before_each = lambda: append_to(large)
    wait_for_polls(repo)
    assert (repo.state("m", 2), probe.count("load m/2")) == (sc.ModelState.UNKNOWN, 0)
    polls.before_each = lambda: None
    eventually(lambda: ask(repo).scale == 2)
    assert probe.count("load m/2") == 1


def test_version_with_a_manifest_does_not_wait(folder, probe):
    for name in "a", "z":
        folder.add(name)
    folder.publish("published", 1)
    prepared = folder.root.rename(folder.root.with_name("prepared"))
    folder.root.mkdir()
    folder.open(control="poll", poll_seconds=PERIOD, load_threads=1)
    prepared.rename(folder.root)
    eventually(lambda: len(probe.events) == 3)
    assert probe.events[0] == "load published/1"


def test_half_copied_published_version_is_served_once_whole(repo, folder, probe, ask):
    folder.publish("source", 7)
    staged = shutil.copytree(folder / "source/1", folder / "m/.copy")
    (staged / "model.safetensors").write_bytes(b"half")
    staged.rename(folder / "m/2")
    eventually(lambda: repo.state("m", 2) is sc.ModelState.UNAVAILABLE)
    assert (ask(repo).scale, probe.count("load m/1")) == (1, 1)
    shutil.copy(folder / "source/1/model.safetensors", folder / "m/2")
    eventually(lambda: ask(repo).scale == 7)


def test_closing_does_not_wait_for_the_next_poll(folder, threads):
    before = set(threading.enumerate())
    repo = folder.open(control="poll", poll_seconds=3600)
    (poller,) = (t for t in set(threading.enumerate()) - before if t.name == "servecore-poll")
    threads.start(repo.close, timeout=None).result(DEADLINE)
    assert not poller.is_alive()


def test_explicitly_loaded_model_is_unloaded_when_its_folder_is_removed(folder, polls):
    with polls.paused:  # No poll ever sees the model's folder.
        repo = folder.open(control="poll", poll_seconds=PERIOD)
        folder.add("m")
        repo.load("m").result(DEADLINE)
        folder.remove("m")
    eventually(lambda: not repo.live_states())


def test_old_version_that_never_settles_does_not_hold_up_a_new_one(folder, ask, polls):
    folder.add("m", 1)
    folder.add("m", 2)
    polls.before_each = lambda: append_to(folder / "m/1/log")
    repo = folder.open(control="poll", poll_seconds=PERIOD)
    folder.publish("m", 3)
    eventually(lambda: ask(repo).scale == 3)


@pytest.mark.parametrize("event", ["load m/2", "close m/2"])
@pytest.mark.parametrize("path", ["m/2/log", "m/log"])
def test_model_that_writes_into_its_folder_is_not_reloaded_for_ever(
    repo, folder, probe, ask, caplog, wait_for_polls, event, path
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
    wait_for_polls(repo)
    assert probe.count("load m/2") == loads <= 4
    folder.add("m", 3)
    eventually(lambda: ask(repo).scale == 3)

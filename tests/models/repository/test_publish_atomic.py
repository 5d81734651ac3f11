"""Publishing is atomic, with concurrent publishers and with one that is killed at any step."""

import os
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file

from servecore.artifacts import Publisher, verify, version_numbers
from servecore.models import publish
from servecore.models.config import read_config
from servecore.models.repository.roots import model_names

WEIGHTS = {"w": np.arange(4, dtype=np.float32)}


def hidden(model):
    return [path for path in model.iterdir() if path.name.startswith(".")]


def weight_of(model, version):
    assert verify(model / str(version))
    return load_file(model / str(version) / "model.safetensors")["w"].item()


def test_threads_each_get_a_version_of_their_own(tmp_path, threads):
    versions = threads.map(lambda n: publish(tmp_path, "m", {"w": np.int64(n)}), range(16))
    assert sorted(versions) == list(range(1, 17))
    assert [weight_of(tmp_path / "m", version) for version in versions] == list(range(16))
    assert hidden(tmp_path / "m") == []


def test_processes_each_get_a_version_of_their_own_with_and_without_pruning(tmp_path, run_python):
    printed = run_python("""
        import multiprocessing
        import numpy as np
        from servecore.models import publish

        def both(n):
            weights = {"w": np.int64(n)}
            return publish(".", "all", weights), publish(".", "two", weights, keep=2)

        with multiprocessing.get_context("fork").Pool(4) as pool:
            for versions in pool.map(both, range(12), chunksize=1):
                print(*versions)
    """)
    kept, pruned = np.array(printed.split(), int).reshape(-1, 2).T.tolist()
    assert sorted(kept) == sorted(pruned) == list(range(1, 13))
    assert [weight_of(tmp_path / "all", version) for version in kept] == list(range(12))
    assert sorted(os.listdir(tmp_path / "two")) == ["11", "12"]
    assert weight_of(tmp_path / "two", 12) == pruned.index(12)


def test_staging_folder_of_a_dead_publisher_is_removed(tmp_path):
    abandoned = tmp_path / "m" / ".servecore-staging-0123456789abcdef" / "version"
    abandoned.mkdir(parents=True)
    (abandoned / "model.safetensors").write_bytes(b"half")
    assert publish(tmp_path, "m", WEIGHTS) == 1
    assert os.listdir(tmp_path / "m") == ["1"]


@pytest.mark.slow
def test_kill_at_any_step_leaves_whole_versions_and_the_next_publisher_clears_up(
    tmp_path, run_python
):
    # Child n is killed at its nth file operation, until one finishes before it reaches that.
    printed = run_python("""
        import itertools, os, signal, sys
        import numpy as np
        from servecore.models import publish

        STEPS = {"open", "os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.chmod"}

        def publish_number(model, n):
            publish("models", model, {"w": np.int64(n)}, config={"max_batch_size": n}, keep=1)

        for last in itertools.count():
            publish_number(f"m{last}", 1)
            if os.fork() == 0:
                steps = itertools.count()

                def die(event, args):
                    if event in STEPS and next(steps) == last:
                        os.kill(os.getpid(), signal.SIGKILL)

                sys.addaudithook(die)
                publish_number(f"m{last}", 2)
                os._exit(0)
            code = os.waitstatus_to_exitcode(os.wait()[1])
            print(code)
            if code != -signal.SIGKILL:
                break
    """)
    *killed, survivor = map(int, printed.split())
    assert (set(killed), survivor) == ({-signal.SIGKILL}, 0)
    seen = set()
    for model in (tmp_path / "models").iterdir():
        versions = version_numbers(model)
        assert [weight_of(model, version) for version in versions] == versions
        assert all(path.is_dir() for path in hidden(model))
        seen.add((*versions, f"config {read_config(model)['max_batch_size']}", bool(hidden(model))))
        assert publish(model.parent, model.name, WEIGHTS, keep=1) == versions[-1] + 1
        assert sorted(os.listdir(model)) == [str(versions[-1] + 1), "config.pbtxt"]
    assert seen == {
        (1, "config 1", False),
        (1, "config 1", True),
        (1, "config 2", True),
        (1, 2, "config 2", True),
        (2, "config 2", True),
        (2, "config 2", False),
    }


@pytest.mark.parametrize("is_new", [True, False])
def test_slow_publisher_is_neither_waited_for_nor_cleared_away(tmp_path, monkeypatch, is_new):
    fsync, overtaking = os.fsync, []
    if not is_new:
        (tmp_path / "m").mkdir()

    def overtake_once_staged(descriptor):
        if hidden(tmp_path if is_new else tmp_path / "m"):
            monkeypatch.undo()
            overtaking.append(publish(tmp_path, "m", {"w": np.int64(10)}, config={"name": "m"}))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", overtake_once_staged)
    version = publish(tmp_path, "m", {"w": np.int64(20)}, config={"max_batch_size": 2})
    assert (version, overtaking) == (2, [1])
    assert weight_of(tmp_path / "m", 2) == 20
    assert read_config(tmp_path / "m") == {"max_batch_size": 2}
    assert os.listdir(tmp_path) == ["m"]


@pytest.mark.parametrize("is_new", [True, False])
def test_everything_is_synced_before_it_is_visible_and_its_name_after(
    tmp_path, monkeypatch, is_new
):
    model, fsync, synced = tmp_path / "m", os.fsync, set()
    if not is_new:
        model.mkdir()

    def record(descriptor):
        synced.add((os.fstat(descriptor).st_ino, (model / "1").exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    publish(tmp_path, "m", WEIGHTS, files={"a/b": b"c"}, config={"name": "m"})
    assert {(path.stat().st_ino, False) for path in (model, *model.rglob("*"))} <= synced
    assert ((tmp_path if is_new else model).stat().st_ino, True) in synced


def test_first_publish_is_invisible_until_it_is_whole(tmp_path, monkeypatch):
    fsync, seen = os.fsync, set()

    def look(descriptor):
        seen.add(tuple(tuple(sorted(os.listdir(tmp_path / m))) for m in model_names(tmp_path)))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", look)
    publish(tmp_path, "m", WEIGHTS, config={"name": "m"})
    assert seen == {(), (("1", "config.pbtxt"),)}


def test_failed_first_publish_leaves_nothing(tmp_path):
    def write_half(path):
        path.write_bytes(b"half")
        raise OSError("no room")

    with pytest.raises(OSError, match="no room"):
        Publisher(tmp_path, "m", config="").publish(write_half)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("following", ["new", "old"])
def test_killed_first_publish_leaves_no_model_and_the_next_publisher_clears_up(
    tmp_path, run_python, following
):
    publish(root := tmp_path / "models", "old", WEIGHTS)
    run_python("""
        import os
        from servecore.artifacts import Publisher

        Publisher("models", "new").publish(lambda path: (path.touch(), os._exit(0)))
    """)
    assert (model_names(root), len(hidden(root))) == (["old"], 1)
    publish(root, following, WEIGHTS)
    assert hidden(root) == []


def test_failed_write_changes_nothing(tmp_path, run_python):
    publish(tmp_path, "m", WEIGHTS, config={"max_batch_size": 1})
    printed = run_python("""
        import resource
        import numpy as np
        from servecore.models import publish

        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        try:
            publish(".", "m", {"w": np.zeros(1 << 20)}, config={"max_batch_size": 2}, keep=1)
        except OSError as error:
            print(error)
    """)
    assert "File too large" in printed
    assert sorted(os.listdir(tmp_path / "m")) == ["1", "config.pbtxt"]
    assert read_config(tmp_path / "m") == {"max_batch_size": 1}

"""`servecore cache`, on shared and disk caches that these tests make."""

import dataclasses
import json
import signal
import subprocess
import sys
import uuid

import pytest
from disk_caches import fill, found, open_cache
from waiting import DEADLINE, eventually

import servecore as sc
from servecore.cache.trace.format import read_trace
from servecore.cli import main

SIZE = 1 << 20


@pytest.fixture
def name():
    name = f"test-{uuid.uuid4().hex}"
    yield name
    sc.Cache.unlink(name)


@pytest.fixture
def shared(name):
    """A cache with two entries, one hit and one miss. The command is not told its settings."""
    with sc.Cache(SIZE, shared=name, ttl=3600, exact=True) as cache:
        for request in (1, 2):
            assert cache.put(cache.key(request, model="m"), "answer")
        assert [cache.get(cache.key(request, model="m")) for request in (2, 3)] == ["answer", None]
        yield cache


@pytest.fixture
def run(capsys):
    """Run a command that must succeed, and return what it printed."""

    def run(*arguments):
        assert main(["cache", *arguments]) == 0
        printed = capsys.readouterr()
        assert printed.err == ""
        return json.loads(printed.out) if "--json" in arguments else printed.out

    return run


def test_list_shows_a_cache_until_it_is_unlinked(run, name, shared):
    assert name in run("list")
    assert [found["size"] for found in run("list", "--json") if found["name"] == name] == [SIZE]
    sc.Cache.unlink(name)
    assert name not in run("list")
    assert name not in [found["name"] for found in run("list", "--json")]


def test_stats_as_json_has_every_field_and_changes_none(run, name, shared):
    expected = dataclasses.asdict(shared.stats())
    assert run("stats", name, "--json") == expected == dataclasses.asdict(shared.stats())
    assert [expected[field] for field in ("entries", "hits", "misses")] == [2, 1, 1]


def test_stats_as_text_has_a_line_for_a_counter(run, name, shared):
    assert ["entries", "2"] in [line.split() for line in run("stats", name).splitlines()]


@pytest.mark.parametrize("options", [[], ["--json"]], ids=str)
def test_clear_empties_the_cache_of_a_running_process(run, name, shared, options):
    key = shared.key(1, model="m")
    run("clear", name, *options)
    assert len(shared) == 0
    assert shared.put(key, "stale") is False


@pytest.mark.parametrize("options", [[], ["--json"]], ids=str)
def test_unlink_frees_the_name_and_spares_a_running_process(run, name, shared, options):
    run("unlink", name, *options)
    assert sc.Cache.unlink(name) is False
    assert shared.get(shared.key(1, model="m")) == "answer"


@pytest.mark.parametrize("options", [[], ["--json"]], ids=str)
@pytest.mark.parametrize("command", ["stats", "record", "clear", "unlink"])
@pytest.mark.parametrize("suffix", ["", "/malformed"])
def test_unknown_name_is_one_line_and_creates_nothing(capsys, name, suffix, command, options):
    assert main(["cache", command, name + suffix, *options]) == 1
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert name in line
    assert printed.out == ""
    assert sc.Cache.unlink(name) is False


def test_module_runs_as_a_program_and_exits_with_its_status(name, shared, tmp_path):
    def stats():
        command = [sys.executable, "-m", "servecore", "cache", "stats", name, "--json"]
        return subprocess.run(
            command, cwd=tmp_path, capture_output=True, timeout=DEADLINE, check=False
        )

    found = stats()
    assert (found.returncode, json.loads(found.stdout)["entries"]) == (0, 2)
    sc.Cache.unlink(name)
    assert stats().returncode == 1


def test_stats_show_each_model(run, name, shared):
    long, odd = "a" * 50 + "z" * 50, "two\nlines"
    for model in (long, odd):
        shared.put(shared.key(1, model=model), bytes(2000), cost=1.5)
    shared.get(shared.key(1, model=odd))
    models = run("stats", name, "--json", "--models")["models"]
    assert [model.pop("name") for model in models] == [odd, "a" * 30 + "..." + "z" * 30, "m"]
    assert models == [dataclasses.asdict(shared.stats(model)) for model in (odd, long, "m")]
    rows = [line.split() for line in run("stats", name).splitlines()]
    assert rows[-3] == [r"'two\nlines'", "1", "2.188KiB", "100.0%", "1.500", "s"]


def test_models_beyond_the_table_are_shown_as_one(run, name, shared):
    for model in range(100):
        shared.put(shared.key(1, model=str(model)), 1)
    models = run("stats", name, "--json", "--models")["models"]
    assert sum(model["entries"] for model in models) == len(shared) == 102
    assert run("stats", name).count("(others)") == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_record_writes_a_running_caches_trace_when_it_is_stopped(name, shared, tmp_path, number):
    command = [sys.executable, "-m", "servecore", "cache", "record", name]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as recorder:
        try:
            assert recorder.stderr.readline().startswith("Recording")
            for _ in range(5):
                shared.get(shared.key(1, model="m"))
            recorder.send_signal(number)
            assert recorder.wait(DEADLINE) == 0
        finally:
            recorder.kill()
    with open(tmp_path / f"{name}.trace", "rb") as file:
        assert len(read_trace(file).records) == 5


def test_record_ends_after_its_seconds(name, shared, tmp_path):
    assert main(["cache", "record", name, "--seconds=0.01", f"--output={tmp_path / 'out'}"]) == 0
    with open(tmp_path / "out", "rb") as file:
        assert read_trace(file).cache_size == SIZE


def test_stats_and_clear_take_a_disks_folder_while_it_is_in_use(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open_cache("folder") as cache:
        assert fill(cache, range(1000))
        stats = run("stats", "folder", "--json")
        assert (stats["format"], stats["capacity"], stats["entries"]) == (1, 64 << 20, 1000)
        assert stats["used_bytes"] == cache.disk_stats().used_bytes > 1536 * 1000
        assert "entries      1000" in run("stats", str(tmp_path / "folder"))
        assert run("clear", "./folder", "--json") == {"cleared": "./folder"}
        eventually(lambda: found(cache, [999]) == [])
    stats = run("stats", "folder/", "--json")
    assert stats["entries"] == 0 and stats["used_bytes"] < 300_000


def test_clearing_a_shared_cache_clears_its_disk(run, name, tmp_path):
    with open_cache(tmp_path / "folder", shared=name) as cache:
        assert fill(cache, [1])
        run("clear", name)
        assert (found(cache, [1]), cache.disk_stats().entries) == ([], 0)


@pytest.mark.parametrize("action", ["stats", "clear"])
def test_a_folder_with_no_cache_is_an_error_and_is_left_alone(tmp_path, capsys, action):
    for path in (tmp_path, tmp_path / "absent"):
        assert main(["cache", action, str(path)]) == 1
        assert capsys.readouterr().err == f"servecore: there is no disk cache in {path}\n"
    assert not list(tmp_path.iterdir())

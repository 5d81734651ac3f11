"""`servecore cache`, on shared caches that these tests make."""

import dataclasses
import json
import subprocess
import sys
import uuid

import pytest
from waiting import DEADLINE

import servecore as sc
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
@pytest.mark.parametrize("command", ["stats", "clear", "unlink"])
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

"""Which folders are taken, and who may read them."""

import json
import os
import stat
from pathlib import Path

import pytest
from disk_caches import DATABASE, fill, found, open_cache, query

import servecore as sc


def contents(folder):
    return {
        path: (path.stat().st_mode, path.is_file() and path.read_bytes())
        for path in [folder, *folder.iterdir()]
    }


@pytest.mark.parametrize("exists", [False, True])
def test_the_folder_and_its_files_are_the_owners_alone(start, folder, exists):
    if exists:
        (folder / "lost+found").mkdir(parents=True, mode=0o700)
        folder.chmod(0o777)
    previous = os.umask(0)
    try:
        assert fill(start(), [1])
    finally:
        os.umask(previous)
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in contents(folder)} == {0}


def test_each_folder_has_its_own_secret_and_shows_no_request(tmp_path):
    for name in "ab":
        with open_cache(tmp_path / name) as cache:
            cache.put(cache.key("private request", model="private model"), "answer")
    assert query(tmp_path / "a", "SELECT name FROM entries") != query(
        tmp_path / "b", "SELECT name FROM entries"
    )
    assert b"private" not in (tmp_path / "a" / DATABASE).read_bytes()


@pytest.mark.parametrize("name", ["a b?c#d%20", "ünï/côde", "file:x?mode=memory", "\udcff"])
def test_any_path_is_taken_as_it_is(tmp_path, name):
    with open_cache(tmp_path / name) as cache:
        assert fill(cache, [1])
    assert (tmp_path / name / DATABASE).exists()
    with open_cache(str(tmp_path / name)) as cache:
        assert found(cache, [1]) == [1]


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert sc.Disk(Path("~/x"), size="1GiB") == sc.Disk(f"{tmp_path}/x/", size=1 << 30)


def test_a_folder_that_holds_something_else_is_refused_and_left_alone(start, folder):
    folder.mkdir(mode=0o755)
    (folder / "cache.db").write_text("another library's")
    (folder / "servecore-cache.json").write_text("a user's own")
    before = contents(folder)
    with pytest.raises(sc.InvalidConfig, match=r"is not a disk cache: it holds 'cache\.db'"):
        start()
    for path in (folder / "cache.db", folder / "cache.db/below"):
        with pytest.raises(ValueError, match="needs a folder"):
            open_cache(path)
    assert contents(folder) == before


def test_a_stray_file_in_a_cache_is_left_alone(start, folder):
    assert fill(start(), [1])
    (folder / ".DS_Store").write_text("x")
    cache = start()
    assert found(cache, [1]) == [1]
    cache.clear()
    assert (folder / ".DS_Store").exists()


def test_another_users_folder_is_refused(start, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    with pytest.raises(sc.InvalidConfig, match="must belong to this user"):
        start()
    assert not list(folder.iterdir())


@pytest.mark.parametrize("where", ["header", "database"])
def test_a_newer_format_is_refused_and_left_alone(start, folder, where):
    with start() as cache:
        assert fill(cache, [1])
    if where == "header":
        (folder / "servecore-cache.json").write_text(json.dumps({"format": 2}))
    else:
        query(folder, "PRAGMA user_version = 2")
    before = contents(folder)
    with pytest.raises(sc.InvalidConfig, match=r"has format 2.*Upgrade servecore"):
        start()
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("make", "error", "cause"),
    [
        (lambda: sc.Disk("x", size="100kB"), ValueError, "size must be from 1MiB to 60TiB"),
        (lambda: sc.Disk("", size="1GiB"), ValueError, "path must name a folder"),
        (lambda: sc.Disk(None, size="1GiB"), TypeError, "path must be a str or a Path"),
        (lambda: sc.Disk("x", size="1GiB", sync_seconds=0), ValueError, "sync_seconds"),
        (lambda: sc.Cache("1MiB", disk="x"), TypeError, r"must be a servecore\.Disk"),
        (
            lambda: sc.Cache("1MiB", disk=sc.Disk("x", size="1GiB"), device="cuda"),
            ValueError,
            "disk=",
        ),
    ],
)
def test_a_mistake_in_the_settings_is_named(make, error, cause):
    with pytest.raises(error, match=cause):
        make()


def test_sqlite_is_imported_only_for_a_disk(run_python):
    assert run_python("import sys, servecore; print('sqlite3' in sys.modules)") == "False"

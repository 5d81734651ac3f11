"""A repository of several folders."""

import shutil

import pytest
from waiting import DEADLINE, eventually

import servecore as sc
from servecore.serve import reports

TWICE = "is in more than one repository"


@pytest.fixture
def other(folder, tmp_path):
    """A second root. It has "b", which triples, and `folder` has "a", which doubles."""
    folder.add("a", scale=2, config="")
    folder.add("b", scale=3, config="")
    (tmp_path / "other").mkdir()
    return (folder / "b").rename(tmp_path / "other" / "b").parent


@pytest.fixture
def open_both(folder, other, stack):
    return lambda **options: stack.enter_context(sc.Repository([folder.root, other], **options))


@pytest.mark.parametrize("control", ["none", "poll"])
def test_the_models_of_every_path_are_served(open_both, folder, other, ask, control):
    repo = open_both(control=control)
    assert (ask(repo, "a").scale, ask(repo, "b").scale) == (2, 3)
    assert (repo.path, repo.paths) == (folder.root, (folder.root, other))


def test_explicit_control_finds_a_model_in_any_path(open_both, other, ask):
    repo = open_both(control="explicit", load_models="a")
    assert reports.index(repo)[1:] == [{"name": "b"}]
    with pytest.raises(sc.ModelUnavailable, match="is not loaded"):
        ask(repo, "b")
    repo.load("b").result(DEADLINE)
    assert ask(repo, "b").scale == 3
    with pytest.raises(sc.ModelNotFound, match=str(other)):
        repo.load("c").result(DEADLINE)


@pytest.mark.parametrize("control", ["none", "poll", "explicit"])
def test_a_name_in_two_paths_is_an_error(open_both, folder, load_error, control):
    folder.add("b", config="")
    repo = open_both(control=control)
    assert list(repo.failures()) == ([] if control == "explicit" else ["b"])
    assert TWICE in reports.index(repo)[1]["reason"]
    assert TWICE in load_error(repo, "b")


def test_polling_keeps_a_model_that_gets_a_twin_and_follows_its_move(open_both, folder, other, ask):
    repo = open_both(control="poll", poll_seconds=0.01)
    folder.add("b", scale=5)
    eventually(lambda: TWICE in repo.failures().get("b", ""))
    assert ask(repo, "b").scale == 3
    shutil.move(other / "b", other / ".b")
    eventually(lambda: ask(repo, "b").scale == 5 and not repo.failures())


def test_a_path_that_is_given_twice_counts_once(folder, other, tmp_path):
    (tmp_path / "link").symlink_to(other)
    with sc.Repository([other, tmp_path / "link", str(other)]) as repo:
        assert (repo.paths, repo.failures()) == ((other,), {})


def test_no_path_is_an_error():
    with pytest.raises(ValueError, match="at least one path"):
        sc.Repository([])

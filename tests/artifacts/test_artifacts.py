"""A folder either matches its manifest or says which file does not."""

import json
import os
import re
import tracemalloc

import pytest

from servecore import artifacts
from servecore.artifacts import MANIFEST_NAME, CorruptArtifact, verify
from servecore.errors import InvalidRequest

# Folders with this manifest exist, so it must keep opening. The digests are from FIPS 180.
FORMAT_1 = """{
  "format": 1,
  "files": {
    "abc.txt": {
      "size": 3,
      "sha256": "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"
    },
    "sub/empty": {
      "size": 0,
      "sha256": "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855"
    }
  }
}
"""


@pytest.fixture
def folder(tmp_path):
    folder = tmp_path / "1"
    (folder / "sub").mkdir(parents=True)
    (folder / "abc.txt").write_bytes(b"abc")
    (folder / "sub" / "empty").touch()
    (folder / "servecore-manifest.json").write_text(FORMAT_1)
    return folder


def test_format_1_keeps_opening(folder):
    assert verify(folder) is True


def test_sealing_writes_format_1(folder):
    (folder / MANIFEST_NAME).unlink()
    artifacts.write_manifest(folder)
    assert (folder / MANIFEST_NAME).read_text() == FORMAT_1


def test_folder_without_our_manifest_is_not_ours(folder):
    (folder / MANIFEST_NAME).rename(folder / "manifest.json")
    assert verify(folder) is False


def test_bytecode_is_ignored_at_any_depth(folder):
    for parent in (folder, folder / "sub"):
        (parent / "__pycache__").mkdir()
        (parent / "__pycache__" / "model.pyc").touch()
    assert verify(folder) is True


def replace_with_pipe(path):
    path.unlink()
    os.mkfifo(path)


def move_out_and_link(path):
    path.symlink_to(path.rename(path.parents[1] / "outside"))


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        ("abc.txt", lambda path: path.write_bytes(b"abd"), "abc.txt does not match"),
        ("abc.txt", lambda path: path.write_bytes(b"ab"), "abc.txt has 2 bytes, and should have 3"),
        ("sub/empty", os.unlink, "sub/empty is in the manifest but is missing"),
        ("sub/.new", lambda path: path.touch(), "sub/.new is not in the manifest"),
        (f"sub/{MANIFEST_NAME}", lambda path: path.touch(), "is not in the manifest"),
        ("sub/empty", replace_with_pipe, "sub/empty is not a regular file"),
        ("abc.txt", move_out_and_link, "abc.txt is not a regular file"),
        ("sub", move_out_and_link, "sub/empty is in the manifest but is missing"),
        (MANIFEST_NAME, replace_with_pipe, "unreadable"),
    ],
)
def test_damage_is_named(folder, name, damage, cause):
    damage(folder / name)
    with pytest.raises(CorruptArtifact, match=re.escape(cause)):
        verify(folder)


@pytest.mark.parametrize(
    "text",
    [
        b"",
        FORMAT_1.encode()[:100],
        b"\xff",
        b"[]",
        b"[" * 100_000,
        b'{"format": 1}',
        b'{"format": 0, "files": {}}',
        b'{"format": "1", "files": {}}',
        b'{"format": 1, "files": []}',
        b'{"format": 1, "files": {"abc.txt": 3}}',
    ],
    ids=lambda text: str(text[:40]),
)
def test_unreadable_manifest_is_named(folder, text):
    (folder / MANIFEST_NAME).write_bytes(text)
    with pytest.raises(CorruptArtifact, match=f"{MANIFEST_NAME} is unreadable"):
        verify(folder)


def test_newer_format_asks_for_an_upgrade(folder):
    (folder / MANIFEST_NAME).write_text('{"format": 2, "chunks": []}')
    with pytest.raises(CorruptArtifact, match=r"has format 2.*Upgrade"):
        verify(folder)


def test_manifest_cannot_vouch_for_a_file_outside_its_folder(folder, tmp_path):
    (tmp_path / "outside").write_bytes(b"abc")
    for name in ("../outside", str(tmp_path / "outside")):
        manifest = json.loads(FORMAT_1)
        manifest["files"][name] = manifest["files"]["abc.txt"]
        (folder / MANIFEST_NAME).write_text(json.dumps(manifest))
        with pytest.raises(CorruptArtifact, match="outside"):
            verify(folder)


def test_digest_takes_an_algorithm(folder):
    assert artifacts.file_digest(folder / "abc.txt", "md5") == "900150983cd24fb0d6963f7d28e17f72"


def test_digest_does_not_hold_the_file_in_memory(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(16 << 20)
    tracemalloc.start()
    try:
        artifacts.file_digest(tmp_path / "large")
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
    finally:
        tracemalloc.stop()


def test_versions_are_folders_named_by_plain_integers(tmp_path):
    for name in ["10", "9", "0", "01", "00", "-1", "+2", "1_0", "3.0", " 4", "5\n", "\u0663", "v6"]:
        (tmp_path / name).mkdir()
    (tmp_path / "7").touch()
    (tmp_path / "8").symlink_to("v6")
    assert artifacts.version_numbers(tmp_path) == [0, 8, 9, 10]


@pytest.mark.parametrize("name", ["m", "resnet-50.v2", "a b", "modèle", "a..b"])
def test_one_visible_folder_is_a_name(name):
    artifacts.check_name(name)


@pytest.mark.parametrize("name", ["", ".", "..", ".m", "a/b", "/m", "m/", "a\0b", b"m", 1, None])
def test_anything_else_is_not_a_name(name):
    with pytest.raises(InvalidRequest, match="not a valid name"):
        artifacts.check_name(name)


def test_wait_for_a_lock_has_a_deadline(tmp_path):
    with artifacts.locked(tmp_path), pytest.raises(TimeoutError, match="another writer"):
        artifacts.locked(tmp_path, seconds=0.01).__enter__()


def test_forked_child_does_not_keep_a_lock_that_its_parent_released(run_python, tmp_path):
    printed = run_python("""
        import os
        from pathlib import Path
        from servecore.artifacts import locked

        reader, writer = os.pipe()
        with locked(Path()):
            if os.fork() == 0:
                os.close(writer)
                os.read(reader, 1)
                os._exit(0)
        with locked(Path(), seconds=0):
            print("free")
    """)
    assert printed == "free"

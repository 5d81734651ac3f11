"""The built-in checksum agent."""

import hashlib
import tracemalloc

import pytest
from waiting import DEADLINE

# The digests of "abc" in RFC 1321 and FIPS 180.
MD5 = "900150983cd24fb0d6963f7d28e17f72"
SHA256 = "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"


def checksums(parameters):
    agents = [{"name": "checksum", "parameters": parameters}]
    return {"model_repository_agents": {"agents": agents}}


@pytest.fixture
def repo(folder):
    folder.add("m")
    for path in "m/1/data", "m/shared:data", "outside":
        folder.write(path, "abc")
    return folder.open(control="explicit")


@pytest.mark.parametrize(
    "parameters",
    [
        {"MD5:1/data": MD5},
        {"MD5:1/data": MD5.upper()},
        {"SHA256:1/data": SHA256, "MD5:shared:data": MD5},
    ],
)
def test_matching_files_load(repo, ask, parameters):
    repo.load("m", config=checksums(parameters)).result(DEADLINE)
    assert ask(repo).scale == 1


@pytest.mark.parametrize(
    ("key", "digest", "named"),
    [
        ("MD5:1/model.py", MD5, "1/model.py"),
        ("SHA256:1/model.py", SHA256, "1/model.py"),
        ("SHA256:1/data", MD5, "1/data"),
        ("SHA256:1/data", "", "1/data"),
        ("MD5:1/absent", MD5, "1/absent"),
        ("CRC32:1/data", "352441c2", "CRC32"),
        ("1/data", MD5, "1/data"),
    ],
)
def test_one_bad_entry_fails_the_load_by_name(repo, probe, load_error, key, digest, named):
    config = checksums({"MD5:1/data": MD5, key: digest})
    assert named in load_error(repo, config=config)
    assert probe.events == []


@pytest.mark.parametrize("path", ["../outside", "1/../../outside", "{root}/outside", "link"])
def test_path_is_confined_to_the_models_folder(repo, folder, load_error, path):
    (folder / "m/link").symlink_to(folder / "outside")
    key = "MD5:" + path.format(root=folder.root)
    assert "outside the model's folder" in load_error(repo, config=checksums({key: MD5}))
    assert MD5 not in load_error(repo, config=checksums({key: "0" * 32}))


def test_large_file_is_streamed(repo, folder):
    size = 8 << 20
    config = checksums({"SHA256:1/large": hashlib.sha256(bytes(size)).hexdigest()})
    repo.load("m").result(DEADLINE)  # Imports what a first load needs.
    with (folder / "m/1/large").open("wb") as file:
        file.truncate(size)
    tracemalloc.start()
    try:
        repo.load("m", config=config).result(DEADLINE)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 4

"""A load hashes each new file once, and a model's memory is freed when it is finalised."""

import collections
import hashlib
import os

import pytest
from waiting import eventually

import servecore as sc


@pytest.mark.parametrize("control", ["poll", "explicit"])
def test_each_large_file_is_hashed_once(folder, spy, tmp_path, monkeypatch, control):
    def count(file, digest):
        hashed[os.fspath(file.name)] += 1
        return file_digest(file, digest)

    hashed, file_digest = collections.Counter(), hashlib.file_digest
    monkeypatch.setattr(hashlib, "file_digest", count)
    (outside := tmp_path / "outside").write_bytes(data := bytes(1 << 20))
    config = {
        "backend": "spy",
        "version_policy": {"all": {}},
        "parameters": {"servecore.depends_on": {"string_value": str(outside)}},
    }
    repo = folder.open(control=control, poll_seconds=0.01, backends={"spy": spy})
    for version in (1, 2, 3):
        sc.publish(folder.root, "m", {}, files={"model.safetensors": data}, config=config)
        if control == "explicit":
            repo.load("m").result()
        eventually(lambda v=version: repo.state("m", v) is sc.ModelState.READY)
    files = [outside, *folder.root.glob("m/*/model.safetensors")]
    assert [hashed[str(path)] for path in files] == [1, 1, 1, 1]

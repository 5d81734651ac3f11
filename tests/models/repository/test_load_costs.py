"""A load hashes each new file once, and a model's memory is freed when it is finalised."""

import collections
import gc
import hashlib
import os
import traceback
import types
import weakref

import pytest
from waiting import DEADLINE, eventually

import servecore as sc
from servecore.models.lifecycle import collector

GLOBAL_WEIGHTS = """
import weakref
import numpy as np
from model_probe import probe

WEIGHTS = np.ones(4)
weakref.finalize(WEIGHTS, probe, "freed")

class TritonPythonModel:
    def initialize(self, args):
        probe("load")
        if args["model_version"] == "13":
            self.no_such_attribute

    def execute(self, requests): ...
"""


@pytest.fixture
def memory(monkeypatch):
    """The process's size is what the test says, and only servecore collects garbage."""

    def collect():
        memory.collections += 1
        gc.collect()

    def grow():
        memory.resident += collector.LARGE_BYTES

    memory = types.SimpleNamespace(resident=0, collections=0, grow=grow)
    monkeypatch.setattr(collector, "resident_bytes", lambda: memory.resident)
    monkeypatch.setattr(collector, "gc", types.SimpleNamespace(collect=collect))
    gc.disable()
    yield memory
    gc.enable()


@pytest.mark.parametrize("sign", ["grew in the load", "grew later", "large file"])
def test_global_weights_are_freed_by_a_swap_and_by_an_unload(folder, probe, memory, sign):
    repo = folder.open(control="explicit")
    for version in (1, 2):
        folder.write(f"m/{version}/model.py", GLOBAL_WEIGHTS)
        if sign == "large file":
            folder.write(f"m/{version}/weights", bytes(collector.LARGE_BYTES))
        elif sign == "grew in the load":
            probe.on("load", memory.grow)
        repo.load("m").result()
        assert probe.count("freed") == version - 1
        if sign == "grew later":
            memory.grow()
    repo.unload("m").result()
    assert probe.count("freed") == 2


def test_a_failed_load_frees_its_weights_and_still_says_where_it_failed(folder, probe, memory):
    folder.configure("m", "version_policy { all {} }")
    for version in (1, 13):
        folder.write(f"m/{version}/model.py", GLOBAL_WEIGHTS)
        probe.on("load", memory.grow)
    error = folder.open(control="explicit").load("m").exception()
    assert probe.count("freed") == 2
    assert isinstance(error.__cause__, AttributeError)
    assert "in initialize" in "".join(traceback.format_exception(error))


def test_small_models_cause_no_collection(folder, memory, load_error):
    folder.add("m")
    with sc.Repository(folder.root) as repo:
        repo.load("m").result()
        folder.write("m/13/model.py", GLOBAL_WEIGHTS)
        assert "no_such_attribute" in load_error(repo)
    assert memory.collections == 0


def test_a_shutdown_collects_once(memory):
    with sc.Lifecycle(lambda name, version: memory.grow(), load_threads=1) as lifecycle:
        for name in "abc":
            lifecycle.load(name).result()
    assert memory.collections == 1


def test_resident_bytes_counts_memory_that_was_written(run_python):
    grown = run_python("""
        from servecore.models.lifecycle.collector import resident_bytes

        before = resident_bytes()
        weights = b"w" * (64 << 20)
        print(resident_bytes() - before >> 20)
    """)
    assert 48 < int(grown) < 80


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


def test_replacing_a_large_onnx_model_pauses_nobody_for_a_collection(folder, memory):
    folder.add("m", kind="onnx")
    folder.write("m/1/padding", bytes(collector.LARGE_BYTES))
    repo = folder.open()
    with repo.acquire("m") as handle:
        backend = weakref.ref(handle.model._instances[0].backend)
    repo.load("m").result(DEADLINE)
    assert (memory.collections, backend()) == (0, None)

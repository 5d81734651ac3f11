"""What `publish` writes, prunes and refuses."""

import os
import re
import stat
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize

from servecore.artifacts import MANIFEST_NAME, verify
from servecore.errors import InvalidConfig, InvalidRequest
from servecore.models import publish
from servecore.models.config import read_config

WEIGHTS = {"w": np.arange(4, dtype=np.float32)}
GRID = np.arange(12, dtype="<i4").reshape(3, 4)
BFLOAT16 = b"\x80\x3f\x00\xc0"  # 1.0 and -2.0


def stored(folder):
    tensors = deserialize((folder / "model.safetensors").read_bytes())
    return {name: (t["dtype"], t["shape"], bytes(t["data"])) for name, t in tensors}


def int32s(*values):
    return b"".join(value.to_bytes(4, "little") for value in values)


def listing(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if not path.is_dir())


def test_versions_count_up_from_one_and_match_their_manifests(tmp_path):
    assert [publish(str(tmp_path / "new"), "m", WEIGHTS) for _ in range(2)] == [1, 2]
    model = tmp_path / "new" / "m"
    assert sorted(os.listdir(model)) == ["1", "2"]
    assert listing(model / "2") == ["model.safetensors", MANIFEST_NAME]
    assert verify(model / "2")


def test_next_version_follows_whatever_has_taken_a_number(tmp_path):
    for name in ("9", "10", "099", "v200"):
        (tmp_path / "m" / name).mkdir(parents=True)
    (tmp_path / "m" / "11").touch()
    assert publish(tmp_path, "m", WEIGHTS) == 12


NUMPY_CASES = {
    "transposed": (GRID[:2, :2].copy().T, "I32", [2, 2], int32s(0, 4, 1, 5)),
    "strided": (GRID[::2, ::3], "I32", [2, 2], int32s(0, 3, 8, 11)),
    "reversed": (GRID[0, ::-1], "I32", [4], int32s(3, 2, 1, 0)),
    "broadcast": (np.broadcast_to(np.int32(7), 3), "I32", [3], int32s(7, 7, 7)),
    "swapped": (GRID.astype(">i4")[:, 1], "I32", [3], int32s(1, 5, 9)),
    "0-d": (np.array(5, ">i4"), "I32", [], int32s(5)),
    "scalar": (np.bool_(True), "BOOL", [], b"\1"),
    "empty": (np.zeros((0, 3), np.float16), "F16", [0, 3], b""),
    "bfloat16": (np.array([1, 9, -2], ml_dtypes.bfloat16)[::2], "BF16", [2], BFLOAT16),
    "swapped bfloat16": (
        np.frombuffer(b"\x3f\x80\xc0\x00", np.dtype(ml_dtypes.bfloat16).newbyteorder(">")),
        *("BF16", [2], BFLOAT16),
    ),
}


@pytest.mark.parametrize("case", NUMPY_CASES)
def test_array_is_stored_little_endian_in_logical_order(tmp_path, case):
    array, *expected = NUMPY_CASES[case]
    before = array.tobytes()
    publish(tmp_path, "m", {"w": array})
    assert stored(tmp_path / "m" / "1") == {"w": tuple(expected)}
    assert array.tobytes() == before


def test_torch_tensors_come_back_equal_beside_numpy_arrays(tmp_path):
    torch = pytest.importorskip("torch")
    from safetensors.torch import load_file

    grid = torch.arange(6.0).reshape(2, 3)
    tensors = {
        "parameter": torch.nn.Parameter(grid),
        "tied": grid,
        "transposed": grid.T,
        "negated": torch.tensor([1 + 2j]).conj().imag,
        "bfloat16": grid.bfloat16().T.requires_grad_(),
        "0-d bfloat16": torch.tensor(1.5, dtype=torch.bfloat16),
        "float8": grid.to(torch.float8_e4m3fn),
    }
    publish(tmp_path, "m", tensors | {"numpy": GRID})
    loaded = load_file(tmp_path / "m" / "1" / "model.safetensors")
    assert loaded.pop("numpy").tolist() == GRID.tolist()
    assert {name: (t.dtype, t.float().tolist()) for name, t in loaded.items()} == {
        name: (t.dtype, t.float().tolist()) for name, t in tensors.items()
    }
    for refused in (grid.to_sparse(), torch.empty(2, device="meta")):
        with pytest.raises(InvalidRequest, match="cannot store tensor 'w'"):
            publish(tmp_path, "m", {"w": refused})


def test_files_come_from_bytes_paths_and_folders_with_links_followed(tmp_path):
    source = tmp_path / "source"
    (source / "__pycache__").mkdir(parents=True)
    (source / "__pycache__" / "a.pyc").touch()
    (source / "a.py").write_bytes(b"a")
    (source / "link.py").symlink_to("a.py")
    files = {"deep/er/manifest.json": b"{}", "b.py": str(source / "a.py"), "lib": source}
    publish(tmp_path, "m", WEIGHTS, files=files)
    version = tmp_path / "m" / "1"
    expected = {"b.py": b"a", "deep/er/manifest.json": b"{}", "lib/a.py": b"a", "lib/link.py": b"a"}
    assert listing(version) == [*expected, "model.safetensors", MANIFEST_NAME]
    assert {name: (version / name).read_bytes() for name in expected} == expected
    assert verify(version)


def test_exported_folder_with_its_own_weights_can_be_the_whole_version(tmp_path):
    (tmp_path / "export").mkdir()
    (tmp_path / "export" / "model.safetensors").write_bytes(b"theirs")
    publish(tmp_path, "m", {}, files={".": tmp_path / "export"})
    assert (tmp_path / "m" / "1" / "model.safetensors").read_bytes() == b"theirs"


def test_permissions_follow_the_umask(tmp_path):
    (tmp_path / "private").touch(0o600)
    umask = os.umask(0o027)
    try:
        publish(tmp_path, "m", WEIGHTS, files={"a/b": tmp_path / "private"}, config={"name": "m"})
    finally:
        os.umask(umask)
    for path in (tmp_path / "m", *(tmp_path / "m").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) == (0o750 if path.is_dir() else 0o640), path


def test_config_is_written_from_a_dict_text_or_path(tmp_path):
    (tmp_path / "other.pbtxt").write_text("max_batch_size: 3")
    configs = [{"max_batch_size": 1}, "max_batch_size: 2", tmp_path / "other.pbtxt", None]
    for config, size in zip(configs, [1, 2, 3, 3], strict=True):
        publish(tmp_path, "m", WEIGHTS, config=config)
        assert read_config(tmp_path / "m") == {"max_batch_size": size}


def test_equal_config_is_left_untouched_and_a_broken_one_is_replaced(tmp_path):
    path = tmp_path / "m" / "config.pbtxt"
    path.parent.mkdir()
    path.write_text("# Tuned.\nmax_batch_size:4")
    before = path.stat()
    publish(tmp_path, "m", WEIGHTS, config={"max_batch_size": 4})
    assert (path.stat().st_ino, path.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    path.write_text("max_batch_size:")
    publish(tmp_path, "m", WEIGHTS, config={"max_batch_size": 4})
    assert path.read_text() == "max_batch_size: 4\n"


def test_keep_prunes_only_published_versions_and_never_reuses_a_number(tmp_path):
    model = tmp_path / "m"
    (model / "1").mkdir(parents=True)
    (model / "1" / "manifest.json").touch()
    assert [publish(tmp_path, "m", WEIGHTS, keep=2) for _ in range(4)] == [2, 3, 4, 5]
    assert sorted(os.listdir(model)) == ["1", "4", "5"]
    assert [publish(tmp_path, "m", WEIGHTS, keep=1) for _ in range(2)] == [6, 7]
    assert sorted(os.listdir(model)) == ["1", "7"]


def test_pruning_a_linked_version_spares_its_target(tmp_path):
    publish(tmp_path, "other", WEIGHTS)
    (tmp_path / "m").mkdir()
    (tmp_path / "m" / "1").symlink_to(tmp_path / "other" / "1")
    publish(tmp_path, "m", WEIGHTS, keep=1)
    assert os.listdir(tmp_path / "m") == ["2"]
    assert verify(tmp_path / "other" / "1")


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ({"name": "../m"}, "not a valid name"),
        ({"keep": 0}, "at least 1"),
        ({"keep": True}, "at least 1"),
        ({"tensors": [GRID]}, "list"),
        ({"tensors": {1: GRID}}, "1 cannot name a tensor"),
        ({"tensors": {"__metadata__": GRID}}, "cannot name a tensor"),
        ({"tensors": {"w": [1.0]}}, "'w': list is not"),
        ({"tensors": {"w": np.array(["text"])}}, "cannot store tensor 'w'"),
        ({"tensors": {"w": np.array([None])}}, "cannot store tensor 'w'"),
        ({"tensors": {"w": np.ma.masked_equal(GRID, 1)}}, "mask"),
        ({"files": ["model.py"]}, "list"),
        ({"files": {"../x": b""}}, "stay in the version's folder"),
        ({"files": {"a/../../x": b""}}, "stay in the version's folder"),
        ({"files": {"": b""}}, "not a file's name"),
        ({"files": {".": b""}}, "must be a folder"),
        ({"files": {"a\0": b""}}, "NUL"),
        ({"files": {"a" * 256: b""}}, "too long"),
        ({"files": {"__pycache__/a": b""}}, "bytecode"),
        ({"files": {MANIFEST_NAME: b""}}, "which publish writes"),
        ({"files": {"model.safetensors": b""}}, "which publish writes"),
        ({"files": {"a": b"", "./a": b""}}, "a twice"),
        ({"files": {"a/b": b"", "a": b""}}, "a as a file"),
        ({"files": {"model.py": "import numpy"}}, "pass bytes"),
        ({"files": {"model.py": Path("absent.py")}}, "'absent.py', which is not a readable"),
        ({"files": {"lib": Path()}}, "holds no files"),
        ({"files": {"a": 1}}, "not int"),
        ({"config": {"max_batch_sise": 1}}, "max_batch_sise"),
        ({"config": {"name": "other"}}, "is for 'other'"),
        ({"config": "config.pbtxt"}, "pathlib.Path"),
        ({"config": Path("absent.pbtxt")}, "absent.pbtxt"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, monkeypatch, mistake, cause):
    monkeypatch.chdir(tmp_path)
    error = InvalidConfig if "config" in mistake else InvalidRequest
    with pytest.raises(error, match=re.escape(cause)):
        publish("models", **{"name": "m", "tensors": WEIGHTS} | mistake)
    assert os.listdir(tmp_path) == []


def test_absolute_name_in_files_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match="must be relative"):
        publish(tmp_path, "m", WEIGHTS, files={str(tmp_path / "outside"): b""})
    assert os.listdir(tmp_path) == []

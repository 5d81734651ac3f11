"""The decoder treats its input as hostile."""

import collections
import contextlib
import random
import sys

import numpy as np
import pytest

from servecore import _core

Specimen = collections.namedtuple("Specimen", "label weights")

TREES = {
    "scalars": [None, True, -5, 2**80, 1.5, "text é", b"bytes"],
    "containers": {"a": (1, [2, {}]), 3: collections.OrderedDict(b=Specimen("x", None))},
    "arrays": [np.arange(6.0).reshape(2, 3), np.zeros((0, 2), "U3"), np.float32(1)],
    "times": np.arange(3).astype("M8[ms]"),
    "object array": np.array([["a", b"b"]], dtype=object),
    "large buffer": {"x": np.arange(300, dtype=">i4")},
}


def mutate(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        # Headers come first, and are where damage is most dangerous.
        at = rng.randrange(min(len(data), rng.choice([32, 128, len(data)])) or 1)
        patch = rng.choice([rng.randbytes(1), bytes([rng.randrange(32)]), b"\xff" * 8, b"\0", b""])
        data[at : at + rng.choice([len(patch), len(patch), 1])] = patch
    return bytes(data)


def read_every_byte(tree):
    if isinstance(tree, np.ndarray):
        assert tree.nbytes < 1 << 20
        tree.copy()
    elif isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            read_every_byte(item)


@pytest.mark.parametrize("name", TREES)
def test_decoding_inverts_encoding(assert_same, name):
    assert_same(_core.decode(_core.encode(TREES[name])), TREES[name])


@pytest.mark.parametrize("name", TREES)
def test_truncated_input_never_gives_another_tree(assert_same, name):
    data = _core.encode(TREES[name])
    for length in range(len(data)):
        try:
            tree = _core.decode(data[:length])
        except Exception:
            continue
        assert_same(tree, TREES[name])  # Only padding was cut.


@pytest.mark.parametrize("name", TREES)
@pytest.mark.parametrize("mutations", [400, pytest.param(3000, marks=pytest.mark.slow)])
def test_damaged_input_raises_or_decodes_within_its_bounds(name, mutations):
    rng = random.Random(name)
    data = _core.encode(TREES[name])
    refused = 0
    for _ in range(mutations):
        try:
            tree = _core.decode(mutate(data, rng))
        except Exception as error:
            assert not isinstance(error, MemoryError | SystemError)
            refused += 1
        else:
            read_every_byte(tree)
    assert refused > 0


def test_noise_leaves_the_decoder_working():
    rng = random.Random(0)
    for _ in range(5000):
        with contextlib.suppress(Exception):
            _core.decode(rng.randbytes(rng.randrange(80)))
    assert _core.decode(_core.encode([1, "a"])) == [1, "a"]


def test_class_named_by_the_bytes_is_never_imported(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("class Bait: pass")
    monkeypatch.syspath_prepend(tmp_path)
    data = _core.encode(collections.namedtuple("Bait", "x", module="genuine")(1))
    assert b"genuine" in data
    with pytest.raises(Exception, match="Bait"):
        _core.decode(data.replace(b"genuine", b"planted"))
    assert "planted" not in sys.modules


def test_buffers_are_aligned_to_64_bytes():
    arrays = [np.full(size, 0xA0 + i, np.uint8) for i, size in enumerate([1025, 2001, 4099])]
    data = _core.encode(["odd", *arrays])
    assert [data.index(array.tobytes()) % 64 for array in arrays] == [0, 0, 0]

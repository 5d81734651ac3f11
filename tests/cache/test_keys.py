"""Which requests share an entry, and which never do."""

import math
from collections import OrderedDict

import numpy as np
import pytest

import servecore as sc

SIX = np.arange(6, dtype=np.float32)
LARGE = np.arange(4096, dtype=np.float32)

DIFFERENT = {
    "shape": [SIX, SIX.reshape(2, 3), SIX.reshape(3, 2), SIX.reshape(1, 6), SIX.tobytes()],
    "large shape": [LARGE, LARGE.reshape(64, 64), LARGE.reshape(64, 64).T, LARGE.tobytes()],
    "empty shape": [np.zeros(0), np.zeros((0, 1)), np.zeros((1, 0)), np.zeros((0, 2))],
    "dtype": [SIX, SIX.view(np.int32), SIX.view(">f4")],
    "large dtype": [LARGE, LARGE.view(np.int32)],
    "name": [{"a": SIX}, {"b": SIX}, {b"a": SIX}, {"a": SIX, "b": None}],
    "names and values": [{"a": 1, "b": 2}, {"b": 1, "a": 2}, {"ab": "c"}, {"a": "bc"}],
    "one": [1, 1.0, True, "1", b"1", np.int64(1), np.float64(1), np.True_, np.array(1), [1]],
    "zero": [0, 0.0, -0.0, False, None, "", b"", [], (), {}, OrderedDict()],
    "big ints": [-1, 2**64 - 1, 2**64, -(2**64), 2**128, 0],
    "string boundaries": [["ab", "c"], ["a", "bc"], ["abc"], ["abc", ""], "abc"],
    "buffer boundaries": [[LARGE[:n], LARGE[n:]] for n in (0, 1, 2048, 2049, 4096)],
    "buffer order": [[LARGE, -LARGE], [-LARGE, LARGE], [LARGE, LARGE], [-LARGE, -LARGE]],
    "brackets": [[[1], 2], [[1, 2]], [1, [2]], [1, 2], (1, 2), {1: 2}],
    "spelling": ["é", "e\u0301", "é".encode(), "\U0001f642", "\ud83d\ude42", "a", "a\0"],
    "wide characters": ["\x01\x01", "\u0101", "\u0101\x01", "\U00010101"],
    "nested dict order": [{"o": {"a": 1, "b": 2}}, {"o": {"b": 2, "a": 1}}],
    "dict order in a list": [[{"a": 1, "b": 2}], [{"b": 2, "a": 1}]],
}


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("difference", DIFFERENT)
def test_different_requests_keep_their_own_answers(difference, exact):
    with sc.Cache("1MiB", exact=exact) as cache:
        keys = [cache.key(request, model="m") for request in DIFFERENT[difference]]
        for index, key in enumerate(keys):
            cache.put(key, index)
        assert [cache.get(key) for key in keys] == list(range(len(keys)))
        assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"a": 1, "b": SIX, "é": LARGE}, {"é": LARGE.copy(), "b": SIX.copy(), "a": 1}),
        ({f"n{i}": i for i in range(100)}, {f"n{i}": i for i in reversed(range(100))}),
        (LARGE[::2], LARGE[::2].copy()),
        (math.nan, float("nan")),
        ([SIX, SIX], [SIX, SIX.copy()]),
        ("ab", "abé"[:2]),
    ],
    ids=["top-level names", "many names", "strides", "nan", "shared object", "sliced text"],
)
def test_equal_requests_match(share_an_entry, first, second):
    assert share_an_entry(first, second)


@pytest.mark.parametrize("size", [1, 240, 1024, 1025, 70_000, 1_000_000])
@pytest.mark.parametrize("wrap", [np.array, bytes, bytearray.decode], ids=["array", "bytes", "str"])
def test_one_changed_byte_anywhere_misses(share_an_entry, wrap, size):
    for position in {0, size // 2, size - 1}:
        changed = bytearray(size)
        changed[position] = 1
        assert not share_an_entry(wrap(bytearray(size)), wrap(changed))


def test_other_models_and_versions_keep_their_own_answers(cache):
    identities = [("m", None), ("n", None), ("m", 1), ("m", 2), ("m1", None), ("m", "None")]
    identities += [("m", "01"), ("m1", 1), ("m", 11), ("m" * 500, 1), ("m" * 500 + "x", 1)]
    keys = [cache.key("request", model=model, version=version) for model, version in identities]
    for key, identity in zip(keys, identities, strict=True):
        cache.put(key, identity)
    assert [cache.get(key) for key in keys] == identities


def test_version_as_a_number_or_a_string_is_one_version(cache, put_all):
    put_all(cache, ["request"], "answer", version=1)
    assert cache.get(cache.key("request", model="m", version="1")) == "answer"


@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("size", [10, 10_000])
def test_key_is_a_snapshot_of_its_request(size, exact):
    with sc.Cache("1MiB", exact=exact) as cache:
        request = np.zeros(size)
        key = cache.key(request, model="m")
        request[:] = 1
        cache.put(key, "zeros")
        assert cache.get(cache.key(request, model="m")) is None
        assert cache.get(cache.key(np.zeros(size), model="m")) == "zeros"


@pytest.mark.parametrize(("exact", "stored"), [(False, True), (True, False)])
def test_only_an_exact_cache_spends_space_on_large_requests(exact, stored):
    with sc.Cache("256KiB", exact=exact) as cache:
        assert cache.put(cache.key(bytes(1 << 20), model="m"), "answer") is stored


@pytest.mark.parametrize(("method", "args"), [("get", ()), ("put", (1,)), ("delete", ())])
def test_only_this_caches_keys_are_accepted(cache, small_cache, method, args):
    with pytest.raises(ValueError, match="cache"):
        getattr(cache, method)(small_cache.key(1, model="m"), *args)
    with pytest.raises(TypeError, match=r"[Kk]ey"):
        getattr(cache, method)("not a key", *args)


@pytest.mark.parametrize(
    ("identity", "named"),
    [
        ({}, "model"),
        ({"model": None}, "model"),
        ({"model": 3}, "model"),
        ({"model": "m", "version": object()}, "version"),
        ({"model": "m", "versoin": 1}, "versoin"),
    ],
)
def test_bad_identity_is_named(cache, identity, named):
    with pytest.raises(TypeError, match=named):
        cache.key("request", **identity)

"""`sc.fingerprint` of values, files and code."""

import collections
import dataclasses
import datetime
import decimal
import enum
import functools
import os
import queue
import re
import shutil
import sqlite3
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
from waiting import LONG_DEADLINE

import servecore as sc


class Color(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Settings:
    scale: float


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


def pool_of(value):
    pool = queue.Queue()
    pool.put(value)
    return pool


def distinct_values():
    grid = np.arange(6, dtype=np.int32)
    return [
        *(None, True, 1, 1.0, 1j, 0.0, -0.0, "1", b"1", bytearray(b"1"), 2**80, "\ud800"),
        *([], (), {}, set(), frozenset(), [[]], [1, 2], [2, 1], (1, 2), {1, 2}, [[1], 2]),
        *(["ab", "c"], ["a", "bc"], {"a": 1, "b": 2}, {"b": 2, "a": 1}, {"a": 2, "b": 1}),
        *(collections.OrderedDict(a=1, b=2), collections.deque([1]), collections.deque([2])),
        *(collections.defaultdict(int), collections.defaultdict(list), range(3), range(4)),
        *(grid, grid.reshape(2, 3), grid.reshape(3, 2), grid.view(np.float32), grid[::-1]),
        *(np.int32(1), np.array(1, np.int32), np.array(["a"], object), np.array(["b"], object)),
        *(np.ma.array([1, 2], mask=[0, 1]), np.ma.array([1, 2], mask=[1, 0])),
        *(np.zeros(1, [("a", "i4")]), np.zeros(1, [("b", "i4")]), np.dtype("f4"), np.dtype("f8")),
        *(Color.RED, Color.BLUE, Settings(1), Settings(2), Slotted(1), Slotted(2)),
        *(types.SimpleNamespace(a=1), types.SimpleNamespace(a=2), pool_of(1), pool_of(2)),
        *(re.compile("a"), re.compile("a", re.I), decimal.Decimal("1"), decimal.Decimal("1.0")),
        *(datetime.date(2024, 1, 1), datetime.datetime(2024, 1, 1), np.sin, np.cos, len, abs),
        *(functools.partial(round, ndigits=1), functools.partial(round, ndigits=2)),
        *("a".join, "b".join, np.random.default_rng(0), np.random.default_rng(1)),
    ]


def test_equal_values_agree_and_all_others_differ():
    seen = {}
    for value, twin in zip(distinct_values(), distinct_values(), strict=True):
        digest = sc.fingerprint(value)
        assert digest == sc.fingerprint(twin), value
        assert digest not in seen, (value, seen[digest])
        seen[digest] = value


def test_the_digest_of_a_tree_stays_the_same_between_releases():
    """Stored entries are found by it."""
    tree = {"a": [1, 2.5, None], "b": (b"x", {"y"}), "c": np.arange(3, dtype="<i4")}
    assert sc.fingerprint(tree) == (
        "51397f82b74e8a51fd7c021257642880dcc3e2bef9fdc76db338104c439ca0a3"
    )


def test_an_arrays_memory_order_does_not_count():
    grid = np.arange(6).reshape(2, 3)
    assert sc.fingerprint(grid) == sc.fingerprint(np.asfortranarray(grid))


def test_a_cycle_is_read():
    def cycle(value):
        items = [value]
        items.append(items)
        return items

    assert sc.fingerprint(cycle(1)) == sc.fingerprint(cycle(1)) != sc.fingerprint(cycle(2))


def test_deep_nesting_is_refused():
    nested = functools.reduce(lambda inner, _: [inner], range(5000), [])
    with pytest.raises(ValueError, match="nested too deeply"):
        sc.fingerprint(nested)


def test_an_unreadable_object_is_an_error_that_says_where_it_is(tmp_path):
    database = sqlite3.connect(":memory:")
    with open(tmp_path / "file", "w") as file:
        for unreadable in (database, file, (x for x in "ab"), queue.SimpleQueue()):
            with pytest.raises(TypeError, match=r'things\[1\]\["db"\]\.value: .* out of reach'):
                sc.fingerprint(1, {"db": Slotted(unreadable)})
    database.close()


def test_a_file_counts_by_its_contents_alone(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.write_text("weights")
    second.write_text("weights")
    assert sc.fingerprint(first) == sc.fingerprint(second)
    status = second.stat()
    second.write_text("weightz")
    os.utime(second, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert sc.fingerprint(first) != sc.fingerprint(second)


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: (folder / "inner/w").write_text("2"),
        lambda folder: (folder / "inner/w").rename(folder / "inner/v"),
        lambda folder: (folder / "inner/w").rename(folder / "w"),
        lambda folder: (folder / ".hidden").touch(),
        lambda folder: (folder / "empty").mkdir(),
    ],
)
def test_a_folder_counts_by_the_names_and_contents_in_it(tmp_path, change):
    (tmp_path / "a/inner").mkdir(parents=True)
    (tmp_path / "a/inner/w").write_text("1")
    copy = shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert sc.fingerprint(copy) == sc.fingerprint(tmp_path / "a")
    change(copy)
    assert sc.fingerprint(copy) != sc.fingerprint(tmp_path / "a")


def test_a_path_that_is_no_file_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError):
        sc.fingerprint(tmp_path / "missing")
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(ValueError, match="pipe: it is not a file or a folder"):
        sc.fingerprint(tmp_path)


SOURCE = """
import dataclasses, functools, re

PROMPT = "Summarise: "
STOP = {"a", "the"}
WORD = re.compile("[a-z]+")

@dataclasses.dataclass
class Options:
    limit: int = 10

    @property
    def doubled(self):
        return self.limit * 2

@functools.cache
def clean(text):
    return [word for word in WORD.findall(text) if word not in STOP]

def unused():
    return 100

def answer(text, sep=" ", *, upper=False):
    try:
        words = clean(text)[: Options().doubled]
    except KeyError:
        words = []
    return PROMPT + sep.join(map(lambda word: word.title(), words))
"""


def fingerprint_of(source, file="app.py"):
    namespace = {"__name__": "__main__"}
    exec(compile(source, file, "exec"), namespace)
    return sc.fingerprint(namespace["answer"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("    try:", "    # A comment.\n\n    try:"),
        ("import data", "\n\n# A comment.\nimport data"),
        ("clean(text)[", "clean(\n  text,\n)["),
        ("return 100", "return 200"),
        ("def answer(text,", "def answer(text: str,"),
    ],
)
def test_an_edit_that_cannot_change_an_answer_keeps_the_fingerprint(old, new):
    assert old in SOURCE
    assert fingerprint_of(SOURCE.replace(old, new), "moved.py") == fingerprint_of(SOURCE)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("Summarise", "Translate"),
        ('"the"', '"an"'),
        ("[a-z]", "[a-y]"),
        ("= 10", "= 11"),
        ("* 2", "+ 2"),
        ("not in", "in"),
        ('sep=" "', 'sep=""'),
        ("upper=False", "upper=True"),
        ("KeyError", "TypeError"),
        ("title", "lower"),
    ],
)
def test_an_edit_to_the_code_or_to_what_it_uses_changes_the_fingerprint(old, new):
    assert old in SOURCE
    assert fingerprint_of(SOURCE.replace(old, new)) != fingerprint_of(SOURCE)


def test_fingerprints_are_equal_across_processes_and_hash_seeds():
    script = SOURCE + textwrap.dedent(f"""
        import enum, runpy, servecore as sc

        Letter = enum.Enum("Letter", list("ABCDEFGH"))

        class Node:
            def __init__(self, name):
                self.name, self.peers = name, nodes
            def __hash__(self):
                return hash(self.name)

        nodes = []
        nodes += map(Node, "abcdef")
        values = runpy.run_path({__file__!r}, run_name="values")["distinct_values"]()
        for each in (answer, lambda x: x in {{"a", "b", "c"}}, set(Letter), set(nodes), *values):
            print(sc.fingerprint(each))
        """)
    support = str(Path(__file__).parents[2] / "support")
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", f"import sys; sys.path.append({support!r})\n{script}"],
            env=os.environ | {"PYTHONHASHSEED": seed},
            timeout=LONG_DEADLINE,
        ).split()
        for seed in "12"
    )
    assert len(first) > len(distinct_values())
    assert first == second

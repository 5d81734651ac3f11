"""What mypy sees of a memoized function."""

import subprocess
import sys

import pytest

# A line that ends in an error's code must get that error, and no other line may get any.
PROGRAM = """
from collections.abc import AsyncIterator, Iterator
from typing import assert_type

import servecore as sc

cache = sc.Cache("1MiB")

@cache.memoize
def bare(text: str, *, top: int = 1) -> list[int]: return []

@cache.memoize(depends_on=[], audit=0.1)
async def fetch(text: str) -> bytes: return b""

@cache.memoize_rows("texts")
def embed(texts: list[str]) -> list[float]: return []

@cache.memoize
def stream(text: str) -> Iterator[str]: yield text

@cache.memoize
async def astream(text: str) -> AsyncIterator[str]: yield text

@cache.memoize
def anything(*args: int, **kwargs: int) -> int: return 0

@cache.memoize
def label(cls: int) -> str: return ""

class Model:
    @cache.memoize(depends_on=lambda self: [self])
    def method(self, text: str) -> int: return 0

    @cache.memoize_rows("texts")
    async def amethod(self, texts: list[str]) -> list[int]: return []

    @classmethod
    @cache.memoize
    def of_class(cls, text: str) -> int: return 0

    @staticmethod
    @cache.memoize
    def static(text: str) -> int: return 0

class Derived(Model): ...

async def main(model: Model) -> None:
    assert_type(bare("a", top=2), list[int])
    assert_type(await fetch(text="a"), bytes)
    assert_type(embed(["a"]), list[float])
    assert_type(stream("a"), Iterator[str])
    assert_type(astream("a"), AsyncIterator[str])
    assert_type(model.method(text="a"), int)
    assert_type(Derived().method("a"), int)
    assert_type(Model.method(model, "a"), int)
    assert_type(await model.amethod(["a"]), list[int])
    assert_type(Model.of_class("a"), int)
    assert_type(model.of_class("a"), int)
    assert_type(Derived.of_class("a"), int)
    assert_type(Model.static("a"), int)
    assert_type(model.static("a"), int)
    assert_type(bare.cache_info(), sc.CacheInfo)
    assert_type(model.method.cache_info().hits, int)
    assert_type(cache.memoize(model.method)("a"), int)
    assert_type(anything(), int)
    assert_type(label(1), str)
    assert_type(cache.memoize(len)("a"), int)
    assert_type(cache.memoize(lambda: 1)(), int)
    bare(1)  # arg-type
    bare("a", tops=2)  # call-arg
    await fetch()  # call-arg
    fetch("a")  # unused-coroutine
    embed("a")  # arg-type
    stream(1)  # arg-type
    model.method(1)  # arg-type
    await model.amethod("a")  # arg-type
    Model.of_class(1)  # arg-type
    model.static(1)  # arg-type
"""


@pytest.mark.slow
def test_mypy_checks_the_arguments_and_results_of_memoized_functions(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    (tmp_path / "mypy.ini").write_text("[mypy]\nstrict = true\nfollow_imports = silent\n")
    command = [sys.executable, "-m", "mypy", "program.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=600)
    errors = [line for line in run.stdout.splitlines() if ": error: " in line]
    found = [(int(line.split(":")[1]), line.rpartition("[")[2][:-1]) for line in errors]
    lines = enumerate(PROGRAM.splitlines(), 1)
    expected = [(number, line.rpartition("# ")[2]) for number, line in lines if "# " in line]
    assert found == expected, run.stdout + run.stderr

"""The package is typed, and importing it loads only NumPy and starts no thread."""

import ast
import importlib.metadata
import re
from pathlib import Path

import servecore as sc
from servecore import _core

PACKAGE = Path(sc.__file__).parent


def test_import_and_use_load_no_library_but_numpy(run_python):
    loaded = run_python("""
        import sys
        import numpy as np

        before = set(sys.modules)
        import servecore as sc

        double = sc.Cache("1MiB").memoize(lambda x: {"y": x * 2})
        double(np.ones(3)), double(np.ones(3))
        added = {name.partition(".")[0] for name in set(sys.modules) - before}
        print(*sorted(added - sys.stdlib_module_names - {"numpy"}))
    """)
    assert loaded == "servecore"


def test_import_and_use_start_no_thread(run_python):
    started = run_python("""
        import os
        import numpy

        before = set(os.listdir("/proc/self/task"))
        import servecore as sc

        cache = sc.Cache("1MiB", ttl=60)
        cache.put(cache.key(1, model="m"), 2)
        print(len(set(os.listdir("/proc/self/task")) - before))
    """)
    assert started == "0"


def test_numpy_is_the_only_requirement():
    required = [line for line in importlib.metadata.requires("servecore") if "extra" not in line]
    assert [re.match(r"[\w-]+", line).group() for line in required] == ["numpy"]


def test_version_is_that_of_the_distribution():
    assert sc.__version__ == importlib.metadata.version("servecore")


def test_public_names_exist_and_are_documented():
    assert {"Cache", "register_node"} <= set(sc.__all__)
    assert [name for name in sc.__all__ if not getattr(sc, name).__doc__] == []


def test_package_is_marked_as_typed():
    assert (PACKAGE / "py.typed").is_file()


def test_stub_declares_everything_in_the_extension():
    stub = ast.parse((PACKAGE / "_core.pyi").read_text())
    declared = {node.name for node in stub.body if hasattr(node, "name")}
    declared |= {node.target.id for node in stub.body if isinstance(node, ast.AnnAssign)}
    assert {name for name in dir(_core) if not name.startswith("_")} <= declared

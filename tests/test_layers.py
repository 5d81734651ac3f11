"""Imports run one way."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "python" / "servecore"

BASE = {"_core", "errors", "extras", "malloc", "values"}
MAY_IMPORT = {
    "errors": set(),
    "extras": set(),
    "values": BASE,
    "artifacts": BASE,
    "cache": BASE,
    "models": BASE | {"artifacts", "cache"},
    "metrics": BASE | {"cache", "models"},
    "serve": BASE | {"cache", "models", "metrics", "__init__"},  # the last for its version
    "__init__": BASE | {"cache", "models"},
    "rpc": BASE,
    "ps": BASE | {"artifacts", "rpc"},
    "fl": BASE | {"artifacts", "rpc"},
    "cli": BASE | {"__init__", "cache", "serve", "rpc", "ps"},
    "__main__": {"cli"},
}


def file_of(dotted):
    """Return the file that a dotted name is, or is defined in."""
    path = PACKAGE.parent.joinpath(*dotted.split("."))
    found = [path.with_suffix(".py"), path.with_suffix(".pyi"), path / "__init__.py"]
    return next((each for each in found if each.exists()), None) or file_of(
        dotted.rpartition(".")[0]
    )


def imports_of(path):
    """Return the files that it imports when it runs."""
    names, source = (
        [],
        re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "if False: pass\n", path.read_text()),
    )
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            names += [f"{node.module}.{alias.name}" for alias in node.names]
    return {file_of(name) for name in names if name.split(".")[0] == "servecore"}


def part_of(path):
    return Path(path.relative_to(PACKAGE).parts[0]).stem


IMPORTS = {path: imports_of(path) for path in PACKAGE.rglob("*.py")}


def test_each_part_imports_only_those_below_it():
    found = {(part_of(path), part_of(other)) for path in IMPORTS for other in IMPORTS[path]}
    assert ("ps", "rpc") in found
    assert {(a, b) for a, b in found if a != b and b not in MAY_IMPORT[a]} == set()


def test_no_modules_import_each_other():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) >= IMPORTS.keys()

"""Each instance of a Python model has its own modules, as they were when it was loaded."""

import gc
import importlib
import logging
import os
import shutil
import sys
import threading
import types
import weakref

import numpy as np
import pytest
from waiting import DEADLINE

import servecore as sc
from servecore.models.backends.python import PythonBackend

IMPORTS = [
    "from utils import WHO",
    "import utils; WHO = utils.WHO",
    "from . import utils; WHO = utils.WHO",
    "from .utils import WHO",
    "import pkg.deep; WHO = pkg.deep.WHO",
    "import pkg.deep as deep; WHO = deep.WHO",
    "from pkg import deep; WHO = deep.WHO",
    "from plain.folder import WHO",
    "from shared import WHO",
    "import importlib; WHO = importlib.import_module('utils').WHO",
    "import importlib.machinery; WHO = importlib.import_module('pkg.deep').WHO",
    "from importlib import import_module; WHO = import_module('.deep', 'pkg').WHO",
    "from importlib import import_module; WHO = import_module('.utils', __package__).WHO",
    "WHO = __import__('utils').WHO",
    "import os, sys; sys.path.insert(0, os.path.dirname(__file__) + '/lib'); from extra import WHO",
    "import importlib.util as u, os; s = u.spec_from_file_location('x', os.path.dirname(__file__)"
    " + '/utils.py'); x = u.module_from_spec(s); s.loader.exec_module(x); WHO = x.WHO",
]


def helpers(who, version=1):
    return {
        f"{version}/utils.py": f"WHO = {who!r}",
        f"{version}/pkg/__init__.py": "",
        f"{version}/pkg/deep.py": "from .near import WHO",
        f"{version}/pkg/near.py": "from utils import WHO",
        f"{version}/plain/folder.py": "from utils import WHO",
        f"{version}/lib/extra.py": "from utils import WHO",
        "shared.py": "from utils import WHO",
        "utils.py": "WHO = 'hidden by the version'",
    }


@pytest.fixture
def host(monkeypatch):
    """The host program's own `utils` module. Models also import it as `host`, to reach the test."""
    module = types.ModuleType("utils")
    module.WHO = "host"
    monkeypatch.setitem(sys.modules, "utils", module)
    monkeypatch.setitem(sys.modules, "host", module)
    return module


@pytest.mark.parametrize("lazily", [False, True], ids=["at the top", "in execute"])
@pytest.mark.parametrize("statement", IMPORTS)
def test_each_model_imports_its_own_code(models, model_py, answer_of, host, statement, lazily):
    body, top = (statement, "") if lazily else ("", statement)
    files = {"1/model.py": model_py(f"{body}\nanswer = WHO", top=top)}
    path = list(sys.path)
    a, b = (models.load(files | helpers(name), name=name) for name in "ab")
    if lazily:
        shutil.rmtree(models.root / "a")
        models.write(helpers("changed") | {"1/pkg/deep.py": "WHO = 'changed'"}, "b")
    assert (answer_of(b()), answer_of(a())) == ("b", "a")
    assert (sys.path, sys.modules["utils"]) == (path, host)
    assert not {"pkg", "plain", "shared", "extra", "model"} & set(sys.modules)


def test_an_old_load_keeps_its_code_beside_a_new_one(models, model_py, answer_of):
    source = model_py("from utils import WHO as answer")
    models.load({"1/model.py": source, "1/utils.py": "WHO = 'old'"})
    with models.repo.acquire("m") as old:
        new = models.load({"1/utils.py": "WHO = 'new'"})
        assert (answer_of(new()), answer_of(old.infer({}))) == ("new", "old")


def test_versions_have_their_own_code(models, model_py, answer_of):
    files = {f"{v}/model.py": model_py("from shared import WHO as answer") for v in (1, 2)}
    models.load(files | helpers("one", 1) | helpers("two", 2), "version_policy { all {} }")
    assert [answer_of(models.repo.infer("m", {}, version=v)) for v in (1, 2)] == ["one", "two"]


def test_a_file_added_after_the_load_is_not_found(models, model_py):
    infer = models.load({"1/model.py": model_py("import pkg.late"), "1/pkg/__init__.py": ""})
    models.write({"1/pkg/late.py": ""})
    with pytest.raises(sc.InferenceError, match=r"No module named 'pkg\.late'"):
        infer()


def test_an_extension_module_loads_unless_it_has_changed(models, model_py, answer_of):
    original = getattr(importlib.import_module("_statistics"), "__file__", None)
    if original is None:
        pytest.skip("needs an extension module to copy")
    source = model_py("from native import _statistics; answer = _statistics.__file__")
    with open(original, "rb") as file:
        files = {"1/model.py": source, "1/native/_statistics.so": file.read()}
    kept, changed = (models.load(files, name=name) for name in ("kept", "changed"))
    models.write({"1/native/_statistics.so": b""}, "changed")
    assert answer_of(kept()) == str(models.root / "kept/1/native/_statistics.so")
    with pytest.raises(sc.InferenceError, match="has changed since"):
        changed()


def test_models_that_import_at_the_same_time_do_not_mix(models, model_py, answer_of, host):
    host.barrier = threading.Barrier(4, timeout=DEADLINE)
    files = {
        "1/model.py": model_py("answer = first.WHO", top="import first"),
        "1/first.py": "import host; host.barrier.wait(); from utils import WHO",
    }
    for load in [models.start(files | helpers(name), name=name) for name in "abcd"]:
        load.result(DEADLINE)
    assert [answer_of(models.repo.infer(name, {})) for name in "abcd"] == list("abcd")


def test_instances_have_their_own_module_state(models, model_py, host):
    host.seen = []
    initialize = "def initialize(self, args): state.count += 1; host.seen.append(state.count)"
    source = model_py("", top="import host, state", methods=initialize)
    models.load({"1/model.py": source, "1/state.py": "count = 0"}, "instance_group { count: 3 }")
    assert host.seen == [1, 1, 1]


def test_bytecode_is_neither_written_nor_read(models, model_py, answer_of, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    source = model_py("answer = utils.WHO", top="import utils")
    assert answer_of(models.load({"1/model.py": source, "1/utils.py": "WHO = 'a'"})()) == "a"
    assert sorted(path.name for path in (models.root / "m/1").iterdir()) == ["model.py", "utils.py"]

    path = models.root / "m/1/utils.py"
    importlib.import_module("py_compile").compile(path)
    before = path.stat()
    path.write_text("WHO = 'b'")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert answer_of(models.load({})()) == "b"


def test_folders_do_not_hide_installed_packages_or_the_standard_library(
    models, model_py, answer_of
):
    files = {
        "1/model.py": model_py("answer = np.ones(1), json.dumps(None)"),
        "1/json.py": "1 / 0",
        "1/numpy/convert.py": "",
    }
    assert answer_of(models.load(files)()) == "(array([1.]), 'null')"


def test_code_outside_the_model_is_private_too(models, model_py, answer_of, tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/outside.py").write_text("from utils import WHO")
    top = f"import sys; sys.path.append({str(tmp_path / 'common')!r}); import outside"
    files = {"1/model.py": model_py("answer = outside.WHO", top=top)}
    assert [answer_of(models.load(files | helpers(n), name=n)()) for n in "ab"] == ["a", "b"]
    assert str(tmp_path / "common") not in sys.path


def test_find_spec_sees_the_models_modules(models, model_py, answer_of):
    body = (
        "answer = [bool(find_spec(n)) for n in ('pkg.deep', 'pkg.no', 'no', 'numpy', pb.__name__)]"
    )
    source = model_py(body, top="from importlib.util import find_spec")
    infer = models.load({"1/model.py": source} | helpers("m"))
    assert answer_of(infer()) == str([True, False, False, True, True])


POINT = """
    from __future__ import annotations
    import dataclasses, typing

    @dataclasses.dataclass
    class Point:
        dimensions: typing.ClassVar[int] = 1
        x: int
"""


def test_dataclasses_pickle_and_earlier_pickles_find_the_models_classes(
    models, model_py, answer_of, host
):
    host.pickles = [b"cutils\nPoint\n(I3\ntR."]  # utils.Point(3), as training would write it
    body = """
        host.pickles.append(pickle.dumps(Point(3)))
        answer = [pickle.loads(data) == Point(3) for data in host.pickles]
    """
    source = model_py(body, top="import host, pickle; from utils import Point")
    assert answer_of(models.load({"1/model.py": source, "1/utils.py": POINT})()) == str([True] * 2)
    assert answer_of(models.load({})()) == str([True] * 3)


def test_torch_load_finds_the_models_classes_when_given_its_pickle(models, model_py, answer_of):
    body = """
        torch.save(Point(3), buffer := io.BytesIO())
        buffer.seek(0)
        answer = torch.load(buffer, weights_only=False, pickle_module=pickle)
    """
    source = model_py(body, top="import io, pickle, torch; from utils import Point")
    assert answer_of(models.load({"1/model.py": source, "1/utils.py": POINT})()) == "Point(x=3)"


def private_names():
    names = [*sys.modules, *logging.root.manager.loggerDict]
    return {name for name in names if name.startswith("_servecore_model")}


@pytest.mark.parametrize("fails", [False, True], ids=["unloaded", "failed"])
def test_nothing_is_left_of_a_model(models, model_py, host, fails):
    host.weakref, before = weakref, private_names()
    top = f"""
        import host, logging, utils
        logging.getLogger(__name__)
        host.left = host.weakref.ref(utils.Point)
        assert {not fails}
    """
    files = {"1/model.py": model_py("answer = 1", top=top), "1/utils.py": POINT}
    if fails:
        models.load_error(files)
    else:
        models.load(files)()
        models.repo.unload("m").result(DEADLINE)
        gc.collect()
        assert host.left() is None
    assert private_names() <= before


@pytest.mark.slow
def test_500_load_cycles_stay_flat(models, model_py):
    top = "import logging, utils; logging.getLogger(__name__); BALLAST = bytes(20_000)"
    models.write({"1/utils.py": "class Point: pass"})
    spec = models.spec("model.py", model_py("answer = utils.Point()", top=top))

    def cycle(times):
        for _ in range(times):
            backend = PythonBackend(spec)
            backend.infer({"x": np.ones(1)}, [], {})
            backend.close()
        gc.collect()
        return len(sys.modules), len(sys.meta_path), len(sys.path_importer_cache)

    before = cycle(10)
    blocks = sys.getallocatedblocks()
    assert cycle(500) == before
    assert sys.getallocatedblocks() - blocks < 500

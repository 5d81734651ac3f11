"""Gives each instance private modules, so that two models can each have their own `utils.py`.

An instance's modules are in `sys.modules`, as dataclasses and pickle require, but under a package
whose name is never reused: its `utils` is `_servecore_model_7.utils`. Those modules get their own
`__import__`, which adds the package's prefix to any name that the model has code for.

So an import's result depends only on which module runs it, and not on the thread or the time. The
host program's `sys.path` and modules are never modified, even temporarily.
"""

import builtins
import importlib
import importlib.util
import itertools
import linecache
import logging
import os
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from importlib.machinery import ExtensionFileLoader, ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from servecore.models.backends.python.module_proxies import make_proxies
from servecore.models.backends.python.sources import ModuleLocation, SourceSnapshot

_PREFIX = "_servecore_model_"
_ANY_PACKAGE = re.compile(rf"^{_PREFIX}\d+\.")
_package_numbers = itertools.count(1)
_importers: dict[str, "ModelImporter"] = {}
_meta_path_lock = threading.Lock()


class ModelImporter:
    """Imports the modules of one instance.

    `provided` holds existing modules, by name, that only this instance can import.
    """

    def __init__(self, location: Path, file: Path, provided: Mapping[str, ModuleType]) -> None:
        self._file = os.path.abspath(file)
        self._folders = [os.path.dirname(self._file), os.path.abspath(location)]
        self._sources = SourceSnapshot(self._folders[1], self._folders[0])
        self._package = f"{_PREFIX}{next(_package_numbers)}"
        self._main = f"{self._package}.{file.stem.replace('.', '_')}"
        self._host_path = set(sys.path) - set(self._folders)
        self._owned: dict[tuple[str, ...], bool] = {}
        self._modules: list[ModuleType] = []
        self._builtins = vars(builtins) | {"__import__": self.dunder_import}
        self._provided = {**make_proxies(self, [*sys.path, *self._folders]), **provided}
        self._sys = self._provided["sys"]
        with _meta_path_lock:
            # The finder is never removed, since an import running in another thread could then skip
            # an entry of sys.meta_path.
            if _Finder not in sys.meta_path:
                sys.meta_path.insert(0, _Finder)
        _importers[self._package] = self

    def import_main(self) -> ModuleType:
        return importlib.import_module(self._main)

    def close(self) -> None:
        """Remove this instance's modules, cached source lines and loggers from the process."""
        _importers.pop(self._package, None)
        module_ids = {id(module) for module in self._modules}
        for name, module in sys.modules.copy().items():
            if id(module) in module_ids or name.partition(".")[0] == self._package:
                sys.modules.pop(name, None)
        self._modules.clear()
        for path in self._sources.paths():
            linecache.cache.pop(path, None)
        # `logging.getLogger(__name__)` would otherwise leave a logger behind at every load.
        with logging._lock:  # type: ignore[attr-defined]
            loggers = logging.root.manager.loggerDict
            for name in [name for name in loggers if name.partition(".")[0] == self._package]:
                del loggers[name]

    def real_name(self, name: str) -> str:
        """Return the key in `sys.modules` of the module that the model imports as `name`."""
        if name.startswith(_PREFIX):  # A pickle may name the package of an earlier load.
            return _ANY_PACKAGE.sub(f"{self._package}.", name)
        return f"{self._package}.{name}" if self._owns(name.partition(".")[0]) else name

    def dunder_import(
        self,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        if level:
            return builtins.__import__(name, globals, locals, fromlist or (), level)
        top = name.partition(".")[0]
        if name in self._provided:
            return self._provided[name if fromlist else top]
        real = self.real_name(name)
        module = builtins.__import__(real, globals, locals, fromlist or (), 0)
        if fromlist:
            return module
        if real != name and not name.startswith(_PREFIX):
            return sys.modules[f"{self._package}.{top}"]
        return self._provided.get(top, module)

    def import_module(self, name: str, package: str | None = None) -> ModuleType:
        name = importlib.util.resolve_name(name, package)
        return self._provided.get(name) or importlib.import_module(self.real_name(name))

    def find_spec(self, name: str, package: str | None = None) -> ModuleSpec | None:
        name = importlib.util.resolve_name(name, package)
        if name in self._provided:
            return self._provided[name].__spec__
        real = self.real_name(name)
        try:
            return importlib.util.find_spec(real)
        except ModuleNotFoundError as error:
            if error.name != real:
                raise
            return None

    def spec_from_file_location(self, name: str, location: Any = None, **options: Any) -> Any:
        if location is not None and os.fspath(location).endswith(".py"):
            options.setdefault("loader", _Loader(name, os.fspath(location), self))
        return importlib.util.spec_from_file_location(name, location, **options)

    def _search_path(self) -> list[str]:
        """Return the folders that the model has added to its `sys.path`, then its own folders."""
        added = [path for path in map(os.fspath, self._sys.path) if path not in self._host_path]
        return list(dict.fromkeys(added + self._folders))

    def _owns(self, top: str) -> bool:
        """Whether the top-level module `top` is the model's own, rather than the host's."""
        if top in sys.stdlib_module_names:
            return False
        if f"{self._package}.{top}" in sys.modules:
            return True
        search = self._search_path()
        key = (top, *search)
        if key not in self._owned:
            found = self._sources.find(top, search)
            self._owned[key] = found is not None and (
                found.file is not None
                # A folder with no __init__.py must not hide an installed package of the same name.
                or (any(map(self._sources.has_code, found.folders or ())) and not _installed(top))
            )
        return self._owned[key]

    def _spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        found: ModuleLocation | None
        if name == self._package:
            init = self._sources.find("__init__", self._folders[:1])
            found = ModuleLocation(init.file if init else None, list(self._folders))
        elif name == self._main:
            found = ModuleLocation(self._file, None)
        else:
            search = self._search_path() if parent == self._package else list(path or ())
            found = self._sources.find(last, search)
        if found is None:
            return None
        if found.file is None:
            spec = ModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = found.folders
            return spec
        if found.file == self._file or found.file.endswith(".py"):
            loader: Any = _Loader(name, found.file, self)
        elif self._sources.is_unchanged(found.file):
            loader = ExtensionFileLoader(name, found.file)
        else:
            raise ImportError(f"{found.file} has changed since the model was loaded", name=name)
        return importlib.util.spec_from_file_location(
            name, found.file, loader=loader, submodule_search_locations=found.folders
        )


def _installed(name: str) -> bool:
    sites = [path for path in sys.path if str(path).endswith(("site-packages", "dist-packages"))]
    return PathFinder.find_spec(name, sites) is not None


class _Finder:
    """The `sys.meta_path` entry that finds every instance's private modules, and no others."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        package, _, own_name = name.partition(".")
        importer = _importers.get(package)
        if importer is None:
            raise ModuleNotFoundError(f"cannot import {name}: its model was unloaded", name=name)
        # Returning None would let the next finder read the module from disk.
        if spec := importer._spec(name, path):
            return spec
        raise ModuleNotFoundError(f"No module named {own_name!r}", name=name)


class _Loader(SourceFileLoader):
    """Compiles source from the snapshot taken at load. Neither reads nor writes bytecode."""

    def __init__(self, name: str, path: str, importer: ModelImporter) -> None:
        super().__init__(name, path)
        self._importer = importer

    def get_data(self, path: str) -> bytes:
        return self._importer._sources.read(path) if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        self._importer._modules.append(module)
        vars(module)["__builtins__"] = self._importer._builtins
        super().exec_module(module)

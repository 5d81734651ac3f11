"""An import system for each instance, so that every model can have a `utils` of its own.

An instance's modules live in `sys.modules` under a package with a name that is never used again:
its `utils` is `_servecore_model_7.utils`. That is what dataclasses and pickle need. Its modules
get a private `__import__`, which adds the prefix to the names that the model has code for. So the
code that asks decides what it gets, whatever the thread and however late, and nothing that the
host sees is ever swapped.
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

from servecore.models.backends.python.module_proxies import stand_ins
from servecore.models.backends.python.sources import Found, Sources

_PREFIX = "_servecore_model_"
_ANY_PACKAGE = re.compile(rf"^{_PREFIX}\d+\.")
_numbers = itertools.count(1)
_open: dict[str, "Imports"] = {}
_installing = threading.Lock()


class Imports:
    """The modules of one instance. `provided` are ready-made ones that only it can import."""

    def __init__(self, location: Path, file: Path, provided: Mapping[str, ModuleType]) -> None:
        self._file = os.path.abspath(file)
        self._folders = [os.path.dirname(self._file), os.path.abspath(location)]
        self._sources = Sources(self._folders[1], self._folders[0])
        self._package = f"{_PREFIX}{next(_numbers)}"
        self._main = f"{self._package}.{file.stem.replace('.', '_')}"
        self._host_path = set(sys.path) - set(self._folders)
        self._owned: dict[tuple[str, ...], bool] = {}
        self._modules: list[ModuleType] = []
        self._builtins = vars(builtins) | {"__import__": self.dunder_import}
        self._provided = {**stand_ins(self, [*sys.path, *self._folders]), **provided}
        self._sys = self._provided["sys"]
        with _installing:
            # It stays: removing it would make an import in another thread skip a finder.
            if _Finder not in sys.meta_path:
                sys.meta_path.insert(0, _Finder)
        _open[self._package] = self

    def import_main(self) -> ModuleType:
        return importlib.import_module(self._main)

    def close(self) -> None:
        """Let go of everything that the process holds under this instance's names."""
        _open.pop(self._package, None)
        ours = {id(module) for module in self._modules}
        for name, module in sys.modules.copy().items():
            if id(module) in ours or name.partition(".")[0] == self._package:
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
        """Return the name in `sys.modules` of what this model calls `name`."""
        if name.startswith(_PREFIX):  # perhaps an earlier load's, from a pickle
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
        """Return the model's folders, and what it has added to its `sys.path`."""
        added = [path for path in map(os.fspath, self._sys.path) if path not in self._host_path]
        return list(dict.fromkeys(added + self._folders))

    def _owns(self, top: str) -> bool:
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
                # A plain folder, say of data, must not hide an installed package of its name.
                or (any(map(self._sources.has_code, found.folders or ())) and not _installed(top))
            )
        return self._owned[key]

    def _spec(self, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        parent, _, last = name.rpartition(".")
        found: Found | None
        if name == self._package:
            init = self._sources.find("__init__", self._folders[:1])
            found = Found(init.file if init else None, list(self._folders))
        elif name == self._main:
            found = Found(self._file, None)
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
    """Finds the modules of every open instance, and no others."""

    @staticmethod
    def find_spec(
        name: str, path: Sequence[str] | None = None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        if not name.startswith(_PREFIX):
            return None
        package, _, own_name = name.partition(".")
        imports = _open.get(package)
        if imports is None:
            raise ModuleNotFoundError(f"cannot import {name}: its model was unloaded", name=name)
        # Returning None would send the next finder to the disk.
        if spec := imports._spec(name, path):
            return spec
        raise ModuleNotFoundError(f"No module named {own_name!r}", name=name)


class _Loader(SourceFileLoader):
    """Compiles remembered source, and neither reads nor writes bytecode."""

    def __init__(self, name: str, path: str, imports: Imports) -> None:
        super().__init__(name, path)
        self._imports = imports

    def get_data(self, path: str) -> bytes:
        return self._imports._sources.read(path) if path == self.path else super().get_data(path)

    def get_code(self, fullname: str) -> CodeType:
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        self._imports._modules.append(module)
        vars(module)["__builtins__"] = self._imports._builtins
        super().exec_module(module)

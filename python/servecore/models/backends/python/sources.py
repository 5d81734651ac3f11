"""Keeps a model's source in memory, so that a late import sees the files as they were at load."""

import dataclasses
import os
from importlib.machinery import EXTENSION_SUFFIXES

_SUFFIXES = (*EXTENSION_SUFFIXES, ".py")  # in the order that Python tries them
_MAX_NAMESPACE_DEPTH = 4


@dataclasses.dataclass(slots=True)
class _Folder:
    # By file name: a .py file's bytes, or an extension module's `_stamp`. An extension module can
    # be loaded only from disk, so the stamp is kept to detect a change.
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    folders: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True, slots=True)
class ModuleLocation:
    file: str | None  # None for a namespace package
    folders: list[str] | None  # None unless it is a package


class SourceSnapshot:
    """Reads each folder once: the model's own at load, and any other when it is first searched."""

    def __init__(self, location: str, version_folder: str) -> None:
        self._folders: dict[str, _Folder] = {}
        self._read_tree(version_folder, ())
        self._read_tree(location, (), skip_versions=True)

    def read(self, path: str) -> bytes:
        folder, name = os.path.split(os.path.abspath(path))
        try:
            return self._folder(folder).files[name]
        except KeyError:
            raise FileNotFoundError(f"{path} was not there when the model was loaded") from None

    def is_unchanged(self, extension: str) -> bool:
        return os.path.exists(extension) and _stamp(extension) == self.read(extension)

    def paths(self) -> list[str]:
        folders = self._folders.copy()
        return [os.path.join(path, name) for path in folders for name in folders[path].files]

    def find(self, name: str, search: list[str]) -> ModuleLocation | None:
        """Locate a module as Python would if `search` were `sys.path`."""
        portions = []
        for path in map(os.path.abspath, search):
            if name in self._folder(path).folders:
                package = os.path.join(path, name)
                if file := self._module_file(package, "__init__"):
                    return ModuleLocation(file, [package])
                portions.append(package)
            if file := self._module_file(path, name):
                return ModuleLocation(file, None)
        return ModuleLocation(None, portions) if portions else None

    def has_code(self, path: str, depth: int = _MAX_NAMESPACE_DEPTH) -> bool:
        folder = self._folder(path)
        below = folder.folders if depth else ()
        return bool(folder.files) or any(
            self.has_code(os.path.join(path, name), depth - 1) for name in below
        )

    def _module_file(self, path: str, name: str) -> str | None:
        files = self._folder(path).files
        return next((os.path.join(path, name + s) for s in _SUFFIXES if name + s in files), None)

    def _read_tree(
        self, path: str, ancestors: tuple[str, ...], *, skip_versions: bool = False
    ) -> None:
        real = os.path.realpath(path)
        # Store it under its real path too, in case the model resolves __file__ to extend sys.path.
        folder = self._folders[path] = self._folder(real)
        if real not in ancestors:  # A symlink may form a cycle.
            for name in folder.folders:
                if not (skip_versions and name.isdigit()):
                    self._read_tree(os.path.join(path, name), (*ancestors, real))

    def _folder(self, path: str) -> _Folder:
        return self._folders.get(path) or self._folders.setdefault(path, _scan(path))


def _scan(path: str) -> _Folder:
    folder = _Folder()
    try:
        with os.scandir(path) as scan:
            entries = list(scan)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return folder  # Python also skips such entries of sys.path.
    for entry in entries:
        if os.path.isdir(entry):
            if entry.name not in ("__pycache__", ".git"):
                folder.folders.add(entry.name)
        elif entry.name.endswith(_SUFFIXES) and os.path.isfile(entry):
            if entry.name.endswith(".py"):
                with open(entry, "rb") as file:
                    folder.files[entry.name] = file.read()
            else:
                folder.files[entry.name] = _stamp(entry.path)
    return folder


def _stamp(path: str) -> bytes:
    status = os.stat(path)
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}".encode()

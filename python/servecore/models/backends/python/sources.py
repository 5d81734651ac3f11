"""A model's source code, as it was when the model was loaded."""

import dataclasses
import os
from importlib.machinery import EXTENSION_SUFFIXES

_SUFFIXES = (*EXTENSION_SUFFIXES, ".py")  # in the order that Python tries them
_NAMESPACE_DEPTH = 4


@dataclasses.dataclass(slots=True)
class _Folder:
    # A source file's text. An extension module can only be loaded from disk, so it has a stamp.
    files: dict[str, bytes] = dataclasses.field(default_factory=dict)
    folders: set[str] = dataclasses.field(default_factory=set)


@dataclasses.dataclass(frozen=True, slots=True)
class Found:
    file: str | None  # None for a namespace package
    folders: list[str] | None  # None unless it is a package


class Sources:
    """Reads each folder once: the model's own at load, and any other when it is first searched."""

    def __init__(self, location: str, version_folder: str) -> None:
        self._folders: dict[str, _Folder] = {}
        self._remember(version_folder, ())
        self._remember(location, (), skip_versions=True)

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

    def find(self, name: str, search: list[str]) -> Found | None:
        """Find a module as Python would, with `search` for its path."""
        portions = []
        for path in map(os.path.abspath, search):
            if name in self._folder(path).folders:
                package = os.path.join(path, name)
                if file := self._module_file(package, "__init__"):
                    return Found(file, [package])
                portions.append(package)
            if file := self._module_file(path, name):
                return Found(file, None)
        return Found(None, portions) if portions else None

    def has_code(self, path: str, depth: int = _NAMESPACE_DEPTH) -> bool:
        folder = self._folder(path)
        below = folder.folders if depth else ()
        return bool(folder.files) or any(
            self.has_code(os.path.join(path, name), depth - 1) for name in below
        )

    def _module_file(self, path: str, name: str) -> str | None:
        files = self._folder(path).files
        return next((os.path.join(path, name + s) for s in _SUFFIXES if name + s in files), None)

    def _remember(self, path: str, above: tuple[str, ...], *, skip_versions: bool = False) -> None:
        real = os.path.realpath(path)
        # Under its real path too, for a model that resolves __file__ to extend sys.path.
        folder = self._folders[path] = self._folder(real)
        if real not in above:  # a link may lead back up
            for name in folder.folders:
                if not (skip_versions and name.isdigit()):
                    self._remember(os.path.join(path, name), (*above, real))

    def _folder(self, path: str) -> _Folder:
        return self._folders.get(path) or self._folders.setdefault(path, _scan(path))


def _scan(path: str) -> _Folder:
    folder = _Folder()
    try:
        with os.scandir(path) as scan:
            entries = list(scan)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return folder  # Python passes over such entries of a path too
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

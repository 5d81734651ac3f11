"""The built-in codecs for other libraries' types, one file for each library.

To add a library, add its file, and a line to `_FILES`. A file defines:

- `CODECS: dict[bytes, Codec]`. Each name starts with the library's package and a dot, as in
  b"pandas.DataFrame". Names are stored and sent, so they never change.
- `name_for(value) -> bytes | None`, the name of the codec for a value. It may raise
  UnsupportedValue to give a reason.
- Optionally `codec_for_class(cls) -> Codec | None`, for users' subclasses. Those are registered
  under their own qualified names.

A file is imported when a value or a name first needs it. It never imports a third-party library:
it uses one only if the program has imported it. Every `rebuild` must be safe on hostile children.
"""

import functools
import importlib
import weakref
from types import ModuleType

from servecore.extras import package_of
from servecore.values.codec import Codec

# A top-level package, and the file for its classes and their subclasses.
_FILES = {
    "PIL": "pil",
    "builtins": "builtins",
    "datetime": "datetime",
    "decimal": "stdlib",
    "fractions": "stdlib",
    "jax": "jax",
    "jaxlib": "jax",
    "langchain_core": "langchain",
    "numpy": "numpy",
    "pandas": "pandas",
    "pathlib": "stdlib",
    "polars": "polars",
    "pyarrow": "pyarrow",
    "pydantic": "pydantic",
    "pydantic_core": "pydantic",
    "scipy": "scipy",
    "torch": "torch",
    "transformers": "transformers",
    "uuid": "stdlib",
    "zoneinfo": "datetime",
}

_files_by_class: weakref.WeakKeyDictionary[type, list[ModuleType]] = weakref.WeakKeyDictionary()


def name_for(value: object) -> bytes | None:
    """Return the name of the built-in codec for this value, if there is one."""
    for file in _files_for(type(value)):
        name: bytes | None = file.name_for(value)
        if name:
            return name
    return None


def codec_for_class(cls: type) -> Codec | None:
    """Return a new codec for a subclass of a library's class, if the library has such codecs."""
    for file in _files_for(cls):
        codec: Codec | None = (
            file.codec_for_class(cls) if hasattr(file, "codec_for_class") else None
        )
        if codec:
            return codec
    return None


def codec_named(name: bytes) -> Codec | None:
    """Return the built-in codec for an untrusted name."""
    file = _FILES.get(name.partition(b".")[0].decode("latin-1"))
    codec: Codec | None = _load(file).CODECS.get(name) if file else None
    return codec


def _files_for(cls: type) -> list[ModuleType]:
    if (files := _files_by_class.get(cls)) is None:
        names = dict.fromkeys(_FILES.get(package_of(base)) for base in cls.__mro__[:-1])
        files = _files_by_class[cls] = [_load(name) for name in names if name]
    return files


@functools.cache
def _load(file: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{file}")

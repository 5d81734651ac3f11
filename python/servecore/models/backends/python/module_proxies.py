"""Proxies for `sys`, `importlib` and `pickle` that resolve names to a model's private modules."""

import importlib
import importlib.util
import io
import pickle
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from servecore.models.backends.python.imports import ModelImporter


class _ModuleProxy(ModuleType):
    """Overrides a few attributes of a module, and forwards every other access to the real one."""

    def __init__(self, real: ModuleType, /, **overrides: object) -> None:
        super().__init__(real.__name__)
        super().__setattr__("_parts", (real, overrides))

    def __getattribute__(self, name: str) -> Any:
        real, overrides = super().__getattribute__("_parts")
        return overrides[name] if name in overrides else getattr(real, name)

    def __setattr__(self, name: str, value: object) -> None:
        real, overrides = super().__getattribute__("_parts")
        if name in overrides:
            overrides[name] = value
        else:
            setattr(real, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(super().__getattribute__("_parts")[0], name)


def make_proxies(importer: "ModelImporter", path: list[str]) -> dict[str, ModuleType]:
    """Return the proxies for one instance, by module name. `path` becomes its `sys.path`."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            # A pickle written in training may name `utils.Scaler`, meaning this model's `utils`.
            return super().find_class(importer.real_name(module), name)

    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    def loads(data: bytes, /, **options: Any) -> Any:
        return load(io.BytesIO(data), **options)

    util = _ModuleProxy(
        importlib.util,
        find_spec=importer.find_spec,
        spec_from_file_location=importer.spec_from_file_location,
    )
    return {
        "sys": _ModuleProxy(sys, path=path),
        "importlib": _ModuleProxy(
            importlib,
            import_module=importer.import_module,
            __import__=importer.dunder_import,
            util=util,
        ),
        "importlib.util": util,
        "pickle": _ModuleProxy(pickle, Unpickler=Unpickler, load=load, loads=loads),
    }

"""A model's view of the standard modules that import by name or say where imports look."""

import importlib
import importlib.util
import io
import pickle
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from servecore.models.backends.python.imports import Imports


class _StandIn(ModuleType):
    """A module with a few attributes of its own. All others are the real one's, to get and set."""

    def __init__(self, real: ModuleType, /, **own: object) -> None:
        super().__init__(real.__name__)
        super().__setattr__("_parts", (real, own))

    def __getattribute__(self, name: str) -> Any:
        real, own = super().__getattribute__("_parts")
        return own[name] if name in own else getattr(real, name)

    def __setattr__(self, name: str, value: object) -> None:
        real, own = super().__getattribute__("_parts")
        if name in own:
            own[name] = value
        else:
            setattr(real, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(super().__getattribute__("_parts")[0], name)


def stand_ins(imports: "Imports", path: list[str]) -> dict[str, ModuleType]:
    """Return one instance's `sys`, `importlib` and `pickle`, by name."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            # A pickle from training says `utils.Scaler`, and means this model's.
            return super().find_class(imports.real_name(module), name)

    def load(file: Any, **options: Any) -> Any:
        return Unpickler(file, **options).load()

    def loads(data: bytes, /, **options: Any) -> Any:
        return load(io.BytesIO(data), **options)

    util = _StandIn(
        importlib.util,
        find_spec=imports.find_spec,
        spec_from_file_location=imports.spec_from_file_location,
    )
    return {
        "sys": _StandIn(sys, path=path),
        "importlib": _StandIn(
            importlib,
            import_module=imports.import_module,
            __import__=imports.dunder_import,
            util=util,
        ),
        "importlib.util": util,
        "pickle": _StandIn(pickle, Unpickler=Unpickler, load=load, loads=loads),
    }

"""Imports of optional dependencies."""

import importlib
import sys
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Import a module, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'this needs {module}. Install it with: pip install "servecore[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from error


def imported(name: str) -> Any:
    """Return a library if it is imported and whole: another thread may be half way through it."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module

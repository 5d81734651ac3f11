"""Imports optional dependencies, and recognises their classes without importing them."""

import importlib
import sys
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Import a module. If it is not installed, the error names the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'this needs {module}. Install it with: pip install "servecore[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from error


def imported(name: str) -> Any:
    """Return a module if it is fully imported, and otherwise None. Never imports it.

    A module is in `sys.modules` while another thread is still running its import.
    """
    if (module := sys.modules.get(name)) is None:
        return None
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def package_of(origin: object) -> str:
    """Return the top-level package of a class, or of the module with this name."""
    return str(origin.__module__ if isinstance(origin, type) else origin).partition(".")[0]

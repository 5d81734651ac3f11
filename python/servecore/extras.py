"""Imports of optional dependencies."""

import importlib
from typing import Any


def require(module: str, *, extra: str) -> Any:
    """Import a module, or say which extra installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        message = f'this needs {module}. Install it with: pip install "servecore[{extra}]"'
        raise ModuleNotFoundError(message, name=error.name) from error

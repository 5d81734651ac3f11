"""Tells a user's code, which is read, from a library's, which its name and version identify."""

import functools
import os
import sys
import sysconfig

from servecore.extras import package_of


@functools.cache
def _standard_folder() -> str:
    return sysconfig.get_path("stdlib") + os.sep


def is_library(module: object) -> bool:
    """Whether the module of this name is in the standard library or in an installed package."""
    package = package_of(module)
    if package in ("__main__", "__mp_main__"):
        return False
    found = sys.modules.get(str(module)) or sys.modules.get(package)
    file = getattr(found, "__dict__", {}).get("__file__")
    if not isinstance(file, str):  # built in, or a module that an extension made
        return package in sys.stdlib_module_names or (package != module and is_library(package))
    installed = "/site-packages/" in file or "/dist-packages/" in file
    return installed or package == "servecore" or file.startswith(_standard_folder())


@functools.cache
def version_of(package: str) -> str:
    """Return a library's version. The standard library has none.

    Nor has servecore, so that every later release finds the entries on a disk.
    """
    if package in sys.stdlib_module_names or package == "servecore":
        return ""
    declared = getattr(sys.modules.get(package), "__dict__", {}).get("__version__")
    if isinstance(declared, str):
        return str(declared)
    from importlib import metadata  # here, to keep `import servecore` quick

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        names = metadata.packages_distributions().get(package, ())
        return " ".join(metadata.version(name) for name in sorted(set(names)))

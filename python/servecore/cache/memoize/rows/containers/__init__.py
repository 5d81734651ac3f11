"""Containers that hold several columns, such as frames, with one file for each library.

A file never imports its library: it is used only for a value of that library. It defines:

- `supports(value)`: whether it can split this value.
- `row_count(value)`.
- `for_key(name, value)`: a kind and named columns. A row's key has the kind and that row of each
  column, so together they must cover all that a function can see of the row.
- `take(value, rows)`: what the function is given for these rows, or for all if `rows` is None.
- `join(values)`: the rows of several results of `take` that have one kind, as one value.
- `split(name, value)`: a kind and named columns that can be stored, for an output.
- `rebuild(kind, columns)`: the inverse of `split`, given any selection of the rows.

`for_key` and `split` raise UnsupportedValue to refuse a value.
"""

import functools
import importlib
from types import ModuleType

from servecore.extras import imported, package_of

# A top-level package, and the file for its classes.
_FILES = {
    "numpy": "structured",
    "pandas": "pandas",
    "polars": "polars",
    "pyarrow": "pyarrow",
    "scipy": "csr",
    "transformers": "transformers",
}


def library_of(value: object) -> str | None:
    """Return the top-level package of the value's class, if its file supports the value."""
    library = package_of(type(value))
    return library if library in _FILES and file_for(library).supports(value) else None


def check_imported(library: str) -> None:
    """Raise LookupError, which makes a stored row a miss, unless its library is there to use."""
    if imported("scipy.sparse" if library == "scipy" else library) is None:
        raise LookupError(f"{library} has not been imported")


@functools.cache
def file_for(library: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{_FILES[library]}")

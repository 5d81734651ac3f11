"""transformers' BatchEncoding as an argument, and BatchEncoding and ModelOutput as outputs.

A fast tokenizer's `encodings` (offsets, word ids) are no part of a row's key. So the function is
never given them, and its answer cannot depend on them.

An output is not split here. It is a mapping, whose entries `rows/layout.py` splits as a dict's.
"""

import copy
from typing import Any

import numpy as np

from servecore.cache.memoize.rows import columns
from servecore.cache.memoize.rows.columns import Columns
from servecore.extras import imported
from servecore.values.codec import UnsupportedValue


def supports(value: Any) -> bool:
    module = imported("transformers.tokenization_utils_base")
    return module is not None and type(value) is module.BatchEncoding


def row_count(value: Any) -> int:
    return len(next(iter(value.values()), ()))


def for_key(name: str, value: Any, mask: str | None = None) -> tuple[Any, Columns]:
    """If `mask` is one of the entries, lists of equal length become arrays, for it to apply to."""
    ids = value.get("input_ids")
    if getattr(ids, "ndim", None) == 1 or (type(ids) is list and ids and type(ids[0]) is int):
        raise UnsupportedValue("it encodes one text and not a batch. Give the tokenizer a list.")
    padded = mask in value and type(value[mask]) is list and _as_array(value[mask]) is not None
    kinds, found = [], []
    for entry, rows in value.items():
        path = entry_path(name, entry)
        if (column := columns.as_column(path, rows)) is None:
            raise UnsupportedValue(
                f"its entry {entry!r} is {type(rows).__name__}, and has no rows."
            )
        array = _as_array(rows) if padded and type(rows) is list else None
        kinds.append((entry, column[0], array is not None))
        found.append((path, column[1] if array is None else array))
    if not found:
        raise UnsupportedValue("it has no entries.")
    return (kinds, value.n_sequences), found


def entry_path(name: str, entry: str) -> str:
    return f'{name}["{entry}"]'


def take(value: Any, rows: list[int] | None) -> Any:
    entries = {entry: columns.take(column, rows) for entry, column in value.items()}
    return type(value)(entries, n_sequences=value.n_sequences)


def join(values: list[Any]) -> Any:
    first = values[0]
    entries = {entry: columns.join([value[entry] for value in values]) for entry in first}
    return type(first)(entries, n_sequences=first.n_sequences)


def template_of(value: Any) -> Any:
    """Return a copy of an output with a zero for each entry, or None if it is no such mapping."""
    generic = imported("transformers.utils.generic")
    if supports(value):
        return type(value)(dict.fromkeys(value, 0), n_sequences=value.n_sequences)
    if generic is None or not isinstance(value, generic.ModelOutput):
        return None
    if extras := [
        name for name, item in vars(value).items() if item is not None and name not in value
    ]:
        raise UnsupportedValue(f"its attribute {extras[0]!r} is not one of its entries.")
    return fill(value, [0] * len(value))


def fill(template: Any, entries: Any) -> Any:
    value = copy.copy(template)
    for name, entry in zip(list(template.keys()), entries, strict=True):
        value[name] = entry
    return value


def _as_array(rows: list[Any]) -> Any:
    """Return lists of integers as an array if their lengths are equal, and otherwise None."""
    try:
        array = np.array(rows)
    except ValueError:
        return None
    return array if array.dtype.kind == "i" and array.ndim > 1 else None

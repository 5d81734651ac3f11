"""The index of a pandas argument, which is no part of a row's key and is never stored.

The function is given an index that has no repeated label and is not a RangeIndex. Its output then
shows whether it kept that index, made a default one, or sorted or relabelled the rows.
"""

import sys
from typing import Any

import numpy as np

from servecore.extras import imported


def is_indexed(value: Any) -> bool:
    pd = imported("pandas")
    return pd is not None and isinstance(value, (pd.DataFrame, pd.Series))


def common_index(arguments: list[tuple[str, Any]]) -> Any:
    """Return the index of those arguments that have one, or None."""
    indexed = [(name, value.index) for name, value in arguments if is_indexed(value)]
    for name, index in indexed[1:]:
        if not index.equals(indexed[0][1]):
            raise ValueError(
                f"{indexed[0][0]} and {name} have different indexes. pandas pairs their rows by "
                "label, but memoize_rows pairs them by position. Give them the same index."
            )
    return indexed[0][1] if indexed else None


def given_index(index: Any, rows: list[int] | None) -> Any:
    """Return the index that the function is given for these rows of the caller's, or for all."""
    pd = sys.modules["pandas"]
    # A function that is always called with a default index may align other series with it.
    if _is_default(index) or not index.is_unique:
        return pd.Index(np.arange(len(index if rows is None else rows)))
    taken = index if rows is None else index.take(rows)
    return pd.Index(taken.to_numpy(), name=taken.name) if type(taken) is pd.RangeIndex else taken


def keeps_index(name: str, output: Any, given: Any) -> bool:
    """Whether an output has the index that the function was given, and not a default one."""
    index = output.index
    if _is_default(index) and index.name is None:
        return False
    if given is not None and index.equals(given) and index.names == given.names:
        return True
    raise ValueError(
        f"cannot split {name} into rows: its index is neither that of the function's argument nor "
        "a default one. Return one row for each row given, in the same order. Sort, filter or "
        "relabel the result outside the memoized function."
    )


def _is_default(index: Any) -> bool:
    return type(index) is sys.modules["pandas"].RangeIndex and (index.start, index.step) == (0, 1)

"""Looks up the rows of a dict of tensors, for a caller that has no function to decorate."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from servecore import _core
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.call_spec import describe
from servecore.cache.memoize.rows.columns import as_column
from servecore.cache.memoize.rows.layout import read_layout


def site_for(cache: _core.CacheBase, model: str, version: int) -> CallSite:
    """Return the call site of a model's rows. It is in keys on the disk, so it must not change."""
    spec = describe(lambda context: None, model=model, version=version, ignore=())
    return CallSite(cache, dataclasses.replace(spec, name="rows", variant=()))


def look_up_rows(
    site: CallSite, tensors: Mapping[str, Any], identity: Hashable, options: object
) -> _core.RowBatch:
    """Each row's key also has `identity` and `options`. Raises TypeError for an unknown tensor."""
    columns, kinds = [], []
    for name, tensor in tensors.items():
        if (column := as_column(name, tensor)) is None:
            raise TypeError(f"cannot split {name} into rows")
        columns.append((name, column[1]))
        kinds.append((name, column[0]))
    # A dict's keys do not count towards the 1 KiB up to which a row is compared exactly.
    return _core.RowBatch(site, ({identity: options},), {}, columns, kinds, None, read_layout)

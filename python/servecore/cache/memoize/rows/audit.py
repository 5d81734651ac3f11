"""Checks that a row's answer does not depend on its batch."""

from servecore.cache.memoize.audit import Audit
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.rows.layout import flatten


def compare_rows(
    audit: Audit, site: CallSite, served: object, rows: list[int], recomputed: object
) -> None:
    """Compare `rows` of the served output with `recomputed`, the output for just those."""
    (layout, served_columns), (new_layout, new_columns) = (
        flatten(output, for_audit=True) for output in (served, recomputed)
    )
    matches = 0
    if layout == new_layout and all(len(column) == len(rows) for _, column in new_columns):
        pairs = list(zip(served_columns, new_columns, strict=True))
        matches = sum(
            all(audit.matches(left[row], right[index]) for (_, left), (_, right) in pairs)
            for index, row in enumerate(rows)
        )
    audit.report(
        site,
        len(rows),
        len(rows) - matches,
        what="a cached row in another batch",
        why="Its rows may depend on each other, or it may not be deterministic.",
        stacklevel=5,  # the caller of the memoized function
    )

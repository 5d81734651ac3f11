"""Recomputes a sample of hits, to check that a row's answer does not depend on its batch."""

import dataclasses
import random
import warnings
from typing import Any

from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.rows.columns import as_column
from servecore.cache.memoize.rows.compare import is_close
from servecore.cache.memoize.rows.layout import flatten

_random = random.Random()  # drawing from the global generator would disturb a user's seed


class AuditWarning(RuntimeWarning):
    """A cached row differs from what the function returns for it in another batch."""


@dataclasses.dataclass(frozen=True, slots=True)
class Audit:
    share: float
    rtol: float
    atol: float

    def __post_init__(self) -> None:
        if not 0 <= self.share <= 1:
            raise ValueError(f"audit is a share of hits from 0 to 1, not {self.share}")
        if not (self.rtol >= 0 and self.atol >= 0):
            raise ValueError(f"rtol and atol must be 0 or more, not {self.rtol} and {self.atol}")

    def sample(self, hits: list[int]) -> list[int]:
        return [row for row in hits if _random.random() < self.share]

    def compare(self, site: CallSite, served: object, rows: list[int], recomputed: object) -> None:
        """Compare `rows` of the served output with `recomputed`, the output for just those."""
        (layout, served_columns), (new_layout, new_columns) = (
            flatten(output, as_column) for output in (served, recomputed)
        )
        same_structure = layout == new_layout and all(
            len(column) == len(rows) for _, column in new_columns
        )
        mismatches = [
            row
            for index, row in enumerate(rows)
            if not (same_structure and self._rows_match(served_columns, row, new_columns, index))
        ]
        site.audits += len(rows)
        site.mismatches += len(mismatches)
        if mismatches:
            warnings.warn(
                f"{site.spec.name} gave another answer for a cached row in another batch, beyond "
                f"rtol={self.rtol} and atol={self.atol}. Its rows may depend on each other, or it "
                "may not be deterministic. cache_info() counts the mismatches.",
                AuditWarning,
                stacklevel=5,  # the caller of the memoized function
            )

    def _rows_match(self, served_columns: Any, row: int, new_columns: Any, index: int) -> bool:
        return all(
            is_close(left[row], right[index], self.rtol, self.atol)
            for (_, left), (_, right) in zip(served_columns, new_columns, strict=True)
        )

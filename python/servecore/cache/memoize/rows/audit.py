"""Recomputes a sample of hits, to find out whether rows really are independent."""

import dataclasses
import random
import warnings
from typing import Any

from servecore.cache.memoize.call_site import Site
from servecore.cache.memoize.rows.columns import as_column
from servecore.cache.memoize.rows.compare import is_close
from servecore.cache.memoize.rows.layout import flatten

_random = random.Random()  # our own, so that users' seeded sequences are left alone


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

    def judge(self, site: Site, served: object, rows: list[int], recomputed: object) -> None:
        """Compare some rows of the served output with the output for those rows alone."""
        (layout, ours), (other_layout, theirs) = (
            flatten(output, as_column) for output in (served, recomputed)
        )
        alike = layout == other_layout and all(len(column) == len(rows) for _, column in theirs)
        wrong = [
            row
            for index, row in enumerate(rows)
            if not (alike and self._agree(ours, row, theirs, index))
        ]
        site.audits += len(rows)
        site.mismatches += len(wrong)
        if wrong:
            warnings.warn(
                f"{site.spec.name} gave another answer for a cached row in another batch, beyond "
                f"rtol={self.rtol} and atol={self.atol}. Its rows may depend on each other, or it "
                "may not be deterministic. cache_info() counts the mismatches.",
                AuditWarning,
                stacklevel=4,
            )

    def _agree(self, ours: Any, row: int, theirs: Any, index: int) -> bool:
        return all(
            is_close(left[row], right[index], self.rtol, self.atol)
            for (_, left), (_, right) in zip(ours, theirs, strict=True)
        )

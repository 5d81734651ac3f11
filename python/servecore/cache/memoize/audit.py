"""Audits: a sample of hits is recomputed, and compared with what the cache served."""

import dataclasses
import random
import warnings

from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.compare import is_close

_random = random.Random()  # drawing from the global generator would disturb a user's seed


class AuditWarning(RuntimeWarning):
    """A cached answer differs from what the function returns now."""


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

    def draw(self) -> bool:
        """Whether to audit one hit."""
        return _random.random() < self.share

    def matches(self, served: object, recomputed: object) -> bool:
        return is_close(served, recomputed, self.rtol, self.atol)

    def report(
        self, site: CallSite, audits: int, mismatches: int, *, what: str, why: str, stacklevel: int
    ) -> None:
        """Count audits, and warn of any mismatch. `stacklevel` counts from this method's caller."""
        site.audits.add(audits)
        site.mismatches.add(mismatches)
        if mismatches:
            warnings.warn(
                f"{site.spec.name} gave another answer for {what}, beyond rtol={self.rtol} and "
                f"atol={self.atol}. {why} cache_info() counts the mismatches.",
                AuditWarning,
                stacklevel=stacklevel + 1,
            )

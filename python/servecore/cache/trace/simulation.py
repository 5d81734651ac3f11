"""Estimates what a cache of each size would have done with a trace, by replaying it in a store."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from servecore import _core
from servecore.cache.trace.format import GRANULE, Records, Trace, sample

# A larger cache is simulated at this size, with smaller entries or else with fewer keys.
_MAX_STORE = 256 << 20
_MIN_SHRUNK_ENTRY = 4096
# In a smaller store, tables of fixed size would take another share than in the real cache, and too
# much would depend on which hot keys are in the sample.
_MIN_SCALED_STORE = 256 << 10
_MIN_SCALED_ENTRIES = 1000

_DEFAULT_SIZES = 11
_WORTH_DOUBLING = 0.01  # the least gain in compute saved for which doubling the size pays


@dataclasses.dataclass(frozen=True, slots=True)
class Outcome:
    hit_rate: float
    compute_saved: float  # the share of all the requests' cost that hits saved


class Simulation:
    def __init__(self, trace: Trace) -> None:
        if not len(trace.records):
            raise ValueError("there are no requests to simulate")
        self._trace, self._records = trace, _with_stated_models(trace.records)
        firsts = self._records[np.unique(self._records["key"], return_index=True)[1]]
        scale = 2**trace.sample_shift
        self.keys = len(firsts) * scale
        self.working_set = max(int(firsts["granules"].sum()), len(firsts)) * GRANULE * scale
        # No cache can hit a key's first request.
        self.best = self._outcome(len(firsts), float(firsts["cost_ns"].sum(dtype=float)), scale)
        self._mean_entry = self.working_set / self.keys
        least_scaled = max(_MIN_SCALED_STORE, int(_MIN_SCALED_ENTRIES * self._mean_entry))
        self.min_size = least_scaled * scale if scale > 1 else _core.MIN_SIZE

    def default_sizes(self) -> list[int]:
        """Return the recorded cache's size, and powers of two up to one that holds everything."""
        enough = min(max(self.working_set * 1.15, 4 * self.min_size), _core.MAX_SIZE)
        largest = 2 ** math.ceil(math.log2(enough))
        sizes = {largest >> halvings for halvings in range(_DEFAULT_SIZES)}
        useful = {size for size in sizes if size >= 2 * self._mean_entry or size == largest}
        return sorted(size for size in useful | {self._trace.cache_size} if size >= self.min_size)

    def run(self, size: int, policy: str) -> Outcome:
        """Requires: size >= min_size. It may be called from several threads."""
        shift = self._trace.sample_shift
        shrink = max(min((size >> shift) / _MAX_STORE, self._mean_entry / _MIN_SHRUNK_ENTRY), 1)
        while (scaled := round((size >> shift) / shrink)) > _MAX_STORE:
            shift += 1
        records = (
            self._records if shift == self._trace.sample_shift else sample(self._records, shift)
        )
        misses, cost_ns = _core.replay(records, scaled, policy, shrink)
        return self._outcome(misses, cost_ns, 2**shift)

    def _outcome(self, misses: int, cost_ns: float, scale: int) -> Outcome:
        """Scale up the misses, and not the hits: those depend on which hot keys were sampled."""
        totals = self._trace.totals
        hit_rate = max(1 - misses * scale / totals.requests, 0)
        saved = max(1 - cost_ns * scale / totals.cost_ns, 0) if totals.cost_ns else hit_rate
        return Outcome(hit_rate, saved)


def enough_size(sizes: Sequence[int], saved: Sequence[float], best: float) -> int | None:
    """Return the least size from which no doubling pays, or None if the largest is too small."""
    if best - saved[-1] >= _WORTH_DOUBLING:
        return None
    enough = len(sizes) - 1
    while enough > 0:
        doublings = max(math.log2(sizes[enough] / sizes[enough - 1]), 1)
        if saved[enough] - saved[enough - 1] >= _WORTH_DOUBLING * doublings:
            break
        enough -= 1
    return sizes[enough]


def _with_stated_models(records: Records) -> Records:
    """Only an insert shows that its cost was stated. Assume so for all its model's requests."""
    stated = np.unique(records["model"][records["cost_is_stated"] != 0])
    records = records.copy()
    records["cost_is_stated"] = np.isin(records["model"], stated)
    return records

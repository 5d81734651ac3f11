"""Keeps a trace within a size, by halving its sample of the keys whenever it fills.

A cache that is smaller in the same proportion has about the same miss ratio on such a sample
(SHARDS: Waldspurger, Park, Garthwaite and Ahmad, 2015). That holds only for a sample of many keys.
"""

import logging

import numpy as np

from servecore.cache.trace.format import HEADER, RECORD, Records, Totals, Trace, sample

DEFAULT_MAX_SIZE = "64MiB"
MIN_KEYS = 8192

_log = logging.getLogger("servecore")


class Sampler:
    def __init__(self, max_size: int) -> None:
        self._records = np.empty((max_size - HEADER.size) // RECORD.itemsize, RECORD)
        self._count, self._totals = 0, Totals()
        self.shift = 0

    def add(self, records: Records, totals: Totals) -> bool:
        """Append requests, given the totals up to their end. Return False if the trace is full."""
        records = sample(records, self.shift)
        while len(records) > (room := len(self._records) - self._count):
            half = sample(self._records[: self._count], self.shift + 1)
            half_of_new = sample(records, self.shift + 1)
            if len(np.union1d(half["key"], half_of_new["key"])) < MIN_KEYS:
                self._append(records[:room], _between(self._totals, totals, room / len(records)))
                _log.warning("the trace is full, and ends after %d requests", self._totals.requests)
                return False
            self.shift, self._count, records = self.shift + 1, 0, half_of_new
            self._append(half, self._totals)
        self._append(records, totals)
        return True

    def trace(self, cache_size: int = 0) -> Trace:
        records, totals = self._records[: self._count], self._totals
        return Trace(records=records, sample_shift=self.shift, totals=totals, cache_size=cache_size)

    def _append(self, records: Records, totals: Totals) -> None:
        self._records[self._count : self._count + len(records)] = records
        self._count, self._totals = self._count + len(records), totals


def _between(start: Totals, end: Totals, share: float) -> Totals:
    requests, cost_ns, lost = (a + (b - a) * share for a, b in zip(start, end, strict=True))
    return Totals(round(requests), cost_ns, round(lost))

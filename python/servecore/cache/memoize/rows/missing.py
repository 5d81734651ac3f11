"""Obtains the rows that a batch missed: from a tier, the function, or another caller."""

import time
from collections.abc import Callable, Collection
from typing import Any

from servecore import _core
from servecore._core import Key, TierLookup
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.changes import IsCurrent
from servecore.cache.memoize.compare import has_axis
from servecore.cache.memoize.rows.columns import Columns
from servecore.cache.memoize.rows.index import given_index
from servecore.cache.memoize.rows.layout import flatten
from servecore.cache.singleflight.claims import compute_claimed
from servecore.cache.singleflight.compute import wait_for_room
from servecore.cache.singleflight.flight import Flight
from servecore.cache.singleflight.steps import Step, Steps
from servecore.cache.tiers.tier import Tier


class MissingRows:
    """The `Miss` of a `memoize_rows` call. `call(rows)` runs the function on those rows.

    `index` is that of the call's pandas arguments, or None. Once `is_current` fails, nothing is
    stored or given to a follower. If rows can then no longer be computed, the miss ends with the
    batch incomplete.
    """

    def __init__(
        self,
        site: CallSite,
        batch: _core.RowBatch,
        call: Callable[[list[int]], Any],
        ttl: float | None,
        index: Any,
        is_current: IsCurrent | None,
    ) -> None:
        self._site, self._batch, self._call, self._ttl = site, batch, call, ttl
        self._index, self._is_current = index, is_current
        # Each missing key with the rows that have it. The batch removes keys as it is filled in.
        self.missing = batch.missing

    def fetch_from_disk(self) -> Steps[None]:
        if self.missing and (tiers := self._site.cache._tiers) and tiers.disk:
            yield from self._fetch(tiers.disk, self.missing)

    def hit_rows(self) -> list[int]:
        """Return the rows that were hits. Call this before single flight."""
        missed = {row for rows in self.missing.values() for row in rows}
        return [row for row in range(self._batch.rows) if row not in missed]

    def lead(self, flight: Flight) -> Steps[None]:
        # Fetching before claiming keeps a batch to one round trip.
        if tiers := self._site.cache._tiers:
            if tiers.redis:
                tiers.promote((yield from self._fetch(tiers.redis, flight.keys)))
            yield from wait_for_room(tiers)
        yield from compute_claimed(self._site.cache, flight, self._compute)

    def follow(self, flight: Flight, keys: list[Key]) -> None:
        for key in keys:
            row, length = flight.answers.get(key, (None, None))
            if row is not None and length in (None, self._batch.padded_length):
                self._batch.set_row(key, row)

    def _fetch(self, tier: Tier, keys: Collection[Key]) -> Steps[TierLookup]:
        """Fill in the rows that a tier has."""
        batch, row_keys = self._batch, None
        # A row whose output depends on the padded length is stored under a key with that length.
        if batch.padded_length is not None:
            row_keys = {key: key for key in keys} | {batch.padded_key(key): key for key in keys}
        lookup: TierLookup = yield Step(tier.fetch, tier.async_fetch, list(row_keys or keys))
        batch.take(lookup, row_keys)
        return lookup

    def _compute(self, flight: Flight, keys: Collection[Key]) -> Steps[None]:
        """Run the function on one row for each key. Nothing is stored if the output is invalid."""
        batch, missing = self._batch, self.missing
        # `peek` fills in a row that another flight has stored since our miss.
        computing = [key for key in keys if key in missing and not batch.peek(key)]
        if not (count := len(computing)):
            return
        if self._has_changed():  # the missing rows may no longer be where they were
            self.missing = {}
            return
        positions = [missing[key][0] for key in computing]
        started_ns = time.monotonic_ns()
        output = yield Step(self._call, self._call, positions)
        cost_ns = (time.monotonic_ns() - started_ns) // count
        changed = self._has_changed()
        given = None if self._index is None else given_index(self._index, positions)
        try:
            layout, columns = flatten(output, given)
            rows = _core.ComputedRows(layout, columns, count)
            batch.fill(computing, rows)
        except ValueError:
            if not changed:
                raise
            self.missing = {}
        if changed:
            return
        lengths = _required_lengths(columns, count, batch.padded_length)
        batch.store(computing, rows, [length is not None for length in lengths], self._ttl, cost_ns)
        if flight.close():
            for index, key in enumerate(computing):
                flight.answers[key] = rows.flat(index), lengths[index]

    def _has_changed(self) -> bool:
        return self._is_current is not None and not self._is_current()


def _required_lengths(columns: Columns, count: int, padded: int | None) -> list[int | None]:
    """For each row, the padded length if its output has an axis that long, and otherwise None."""
    if padded is None:
        return [None] * count
    lists: list[Any] = [column for _, column in columns if type(column) is list]
    if any(type(column) is not list and padded in column.shape[1:] for _, column in columns):
        return [padded] * count
    return [
        padded if any(has_axis(items[row], padded) for items in lists) else None
        for row in range(count)
    ]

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


class SplitOutput:
    """What the function returned for `count` rows, ready to be stored by row.

    `index` is the pandas index that the function was given, and `padded` the mask's length.
    """

    def __init__(
        self, output: Any, count: int, elapsed_ns: int, index: Any = None, padded: int | None = None
    ) -> None:
        layout, columns = flatten(output, index)
        self.rows = _core.ComputedRows(layout, columns, count)
        self.lengths = _required_lengths(columns, count, padded)
        self.cost_ns = elapsed_ns // count


class MissingRows:
    """The `Miss` of a call that is cached by row. A subclass says how rows are computed.

    Once `is_current` fails, nothing is stored or given to a follower. If rows can then no longer be
    computed, the miss ends with the batch incomplete.
    """

    def __init__(
        self, site: CallSite, batch: _core.RowBatch, ttl: float | None, is_current: IsCurrent | None
    ) -> None:
        self._site, self._batch, self._ttl, self._is_current = site, batch, ttl, is_current
        self.has_given_up = False

    @property
    def missing(self) -> Collection[Key]:
        return () if self.has_given_up else self._batch.missing

    def compute(self, flight: Flight, keys: list[Key]) -> Steps[None]:
        """Run the function on one row for each key, and `accept` its output."""
        raise NotImplementedError

    def fetch_from_disk(self) -> Steps[None]:
        if self.missing and (tiers := self._site.cache._tiers) and tiers.disk:
            yield from self._fetch(tiers.disk, self.missing)

    def lead(self, flight: Flight) -> Steps[None]:
        # Fetching before claiming keeps a batch to one round trip.
        if tiers := self._site.cache._tiers:
            if tiers.redis:
                tiers.promote((yield from self._fetch(tiers.redis, flight.keys)))
            yield from wait_for_room(tiers)
        yield from compute_claimed(self._site.cache, flight, self._compute_missing)

    def follow(self, flight: Flight, keys: list[Key]) -> None:
        for key in keys:
            row, length = flight.answers.get(key, (None, None))
            if row is not None and length in (None, self._batch.padded_length):
                self._batch.set_row(key, row)

    def to_compute(self, keys: Collection[Key]) -> list[Key]:
        """Return the keys to compute, after filling in any that were stored meanwhile."""
        batch, missing = self._batch, self._batch.missing
        keys = [key for key in keys if key in missing and not batch.peek(key)]
        if keys and self.has_changed():  # the missing rows may no longer be where they were
            self.has_given_up = True
        return [] if self.has_given_up else keys

    def positions(self, keys: list[Key]) -> list[int]:
        """Return the first of the call's rows that has each of these missing keys."""
        missing = self._batch.missing
        return [missing[key][0] for key in keys]

    def accept(self, flight: Flight, keys: list[Key], output: SplitOutput, first: int = 0) -> None:
        """Take the rows from `first` on. Raises ValueError, and stores none, if they do not fit."""
        batch, changed = self._batch, self.has_changed()
        try:
            batch.fill(keys, output.rows, first)
        except ValueError:
            if not changed:
                raise
            self.has_given_up = True
        if changed:
            return
        lengths = output.lengths[first : first + len(keys)]
        bound = [length is not None for length in lengths]
        batch.store(keys, output.rows, first, bound, self._ttl, output.cost_ns)
        if flight.close():
            for index, key in enumerate(keys):
                flight.answers[key] = output.rows.flat(first + index), lengths[index]

    def has_changed(self) -> bool:
        return self._is_current is not None and not self._is_current()

    def _compute_missing(self, flight: Flight, keys: Collection[Key]) -> Steps[None]:
        if computing := self.to_compute(keys):
            yield from self.compute(flight, computing)

    def _fetch(self, tier: Tier, keys: Collection[Key]) -> Steps[TierLookup]:
        """Fill in the rows that a tier has."""
        batch, row_keys = self._batch, None
        # A row whose output depends on the padded length is stored under a key with that length.
        if batch.padded_length is not None:
            row_keys = {key: key for key in keys} | {batch.padded_key(key): key for key in keys}
        lookup: TierLookup = yield Step(tier.fetch, tier.async_fetch, list(row_keys or keys))
        batch.take(lookup, row_keys)
        return lookup


class DirectRows(MissingRows):
    """Computes its rows with `call(rows)`. `index` is that of the call's pandas arguments."""

    def __init__(
        self,
        site: CallSite,
        batch: _core.RowBatch,
        ttl: float | None,
        is_current: IsCurrent | None,
        call: Callable[[list[int]], Any],
        index: Any,
    ) -> None:
        super().__init__(site, batch, ttl, is_current)
        self._call, self._index = call, index

    def compute(self, flight: Flight, keys: list[Key]) -> Steps[None]:
        positions, started_ns = self.positions(keys), time.monotonic_ns()
        output = yield Step(self._call, self._call, positions)
        elapsed_ns = time.monotonic_ns() - started_ns
        given = None if self._index is None else given_index(self._index, positions)
        try:
            split = SplitOutput(output, len(keys), elapsed_ns, given, self._batch.padded_length)
        except ValueError:
            if not self.has_changed():
                raise
            self.has_given_up = True
        else:
            self.accept(flight, keys, split)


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

"""Gets the rows that a batch missed: from the function, or from callers already computing them."""

import time
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from servecore import _core
from servecore._core import Key
from servecore.cache.memoize.rows.compare import has_axis
from servecore.cache.memoize.rows.layout import Columns, flatten
from servecore.cache.singleflight.flight import Flight
from servecore.cache.tiers.sealing import Value

if TYPE_CHECKING:
    from servecore.cache.tiers.redis.tier import Tier


class MissingRows:
    def __init__(self, batch: _core.Batch, ttl: float | None) -> None:
        self._batch, self._ttl = batch, ttl
        self._rows = batch.missing  # shrinks as rows are placed
        self._wanted = set(self._rows)
        self._computing: list[Key] = []
        self._started_ns = 0

    def keys(self) -> Collection[Key]:
        return self._rows

    def hits(self) -> list[int]:
        """Return the rows that did not miss. Only right before any row is placed."""
        missed = {row for rows in self._rows.values() for row in rows}
        return [row for row in range(self._batch.rows) if row not in missed]

    def stored_as(self, keys: Collection[Key]) -> dict[Key, Key]:
        """Map the keys under which these rows may be stored to the rows' own."""
        stored = {key: key for key in keys}
        if self._batch.padded_length is not None:
            stored |= {self._batch.padded_key(key): key for key in keys}
        return stored

    def adopt(
        self, remote: "Tier", site: _core.CallSite, wanted: dict[Key, Key], found: dict[Key, Value]
    ) -> None:
        """Place the rows that a remote tier had."""
        for stored, value in found.items():
            if places := len(self._rows.get(wanted[stored], ())):
                if self._batch.place(wanted[stored], value.encoding):
                    remote.keep(stored, value, site, places)
                else:
                    remote.count_unreadable(stored)

    def start(self, keys: Collection[Key], *, without: Collection[Key] = ()) -> list[int]:
        """Return a row for each of these keys that must be computed."""
        # Another flight may have landed between our miss and our claim.
        skipped = set(without)
        wanted = [key for key in keys if key in self._rows and key not in skipped]
        self._computing = [key for key in wanted if not self._batch.peek(key)]
        self._started_ns = time.monotonic_ns()
        return [self._rows[key][0] for key in self._computing]

    def deliver(self, flight: Flight, output: object) -> None:
        """Take the output for the rows from `start`. Stores nothing unless all of it fits."""
        count = len(self._computing)
        cost_ns = (time.monotonic_ns() - self._started_ns) // count
        layout, columns = flatten(output)
        rows = _core.Rows(layout, columns, count)
        lengths = _required_lengths(columns, count, self._batch.padded_length)
        bound = [length is not None for length in lengths]
        self._batch.deliver(self._computing, rows, bound, self._ttl, cost_ns)
        if flight.close():
            for index, key in enumerate(self._computing):
                flight.answers[key] = rows.flat(index), lengths[index]

    def receive(self, flight: Flight, keys: list[Key]) -> None:
        """Take what another caller's flight delivered. What it did not stays missing."""
        # A failure may come from a row that is not ours, and then it is not our failure.
        if self._wanted.issuperset(flight.keys):
            flight.raise_error()
        for key in keys:
            row, length = flight.answers.get(key, (None, None))
            if row is not None and length in (None, self._batch.padded_length):
                self._batch.place(key, row)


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

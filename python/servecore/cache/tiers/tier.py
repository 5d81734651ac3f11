"""The lookup half of a tier: what a local miss calls, whichever store is behind it."""

import abc
from typing import Any

from servecore import _core
from servecore._core import CallSite, Counter, Key
from servecore.cache.tiers.sealing import TierValue


class Tier(abc.ABC):
    """A slower store behind a local store.

    A tier is asked only for keys that the local store has already counted as misses. When the
    tier has the answer, `keep` turns those misses into hits.
    """

    def __init__(self, store: _core.Store) -> None:
        self._store = store
        self._reset_counts()

    @abc.abstractmethod
    def fetch(self, keys: list[Key]) -> dict[Key, TierValue]:
        """Return the values that the tier has, each with its remaining TTL. A failure is a miss."""

    @abc.abstractmethod
    async def async_fetch(self, keys: list[Key]) -> dict[Key, TierValue]:
        """Like `fetch`, without blocking the event loop."""

    def get(self, key: Key) -> Any:
        """Return the response, or the key itself if there is none. `Cache.get` calls this."""
        return self.decode_and_keep(key, self.fetch([key]), None)

    def decode_and_keep(self, key: Key, found: dict[Key, TierValue], site: CallSite | None) -> Any:
        """Return the response that was fetched for a key, or the key itself if there is none."""
        if (value := found.get(key)) is None:
            return key
        try:
            response = _core.decode(value.encoding)
        except Exception as error:  # for example, it needs a class or a GPU that this host lacks
            self.count_unreadable(key, f"{type(error).__name__}: {error}")
            return key
        self.keep(key, value, site)
        return response

    def keep(self, key: Key, value: TierValue, site: CallSite | None, misses: int = 1) -> None:
        """Store a readable value locally, and recount the misses that it answers as hits."""
        _core.insert_encoded(self._store, key, value.encoding, value.ttl_ns, value.cost_ns, misses)
        self._hits.add(1)
        if site is not None:
            site.count_as_hits(misses)

    def count_unreadable(self, key: Key, cause: str | None = None) -> None:
        """Count an error, and log its cause. Give no cause if it has been logged already."""
        if cause is not None:
            _core.log_unreadable(self._store, key, cause)
        self._errors.add(1)
        _core.count_error(self._store, key)

    def _reset_counts(self) -> None:
        self._lookups, self._hits, self._errors = Counter(), Counter(), Counter()

"""One call of a memoized generator that has missed: its generator, its key and its entry."""

import math
from collections.abc import Callable
from typing import Any

from servecore import _core
from servecore._core import Key
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.changes import IsCurrent
from servecore.cache.singleflight.compute import fetch_remote, store_unless_closed
from servecore.cache.singleflight.steps import Step, Steps

# A stream may hold as much as its cache does, within these bounds.
_MIN_LIMIT, _MAX_LIMIT = 1 << 20, 64 << 20

Entry = tuple[list[Any], Any]  # a stream as it is stored: its items, and its return value


class Call:
    def __init__(
        self,
        site: CallSite,
        new_generator: Callable[[], Any],
        is_current: IsCurrent,
        key: Key,
        ttl: float | None,
    ) -> None:
        self.site, self.key = site, key
        self.new_generator, self.is_current = new_generator, is_current
        self.ttl = ttl or site.cache._ttl or math.inf
        self.limit = min(max(site.cache._size, _MIN_LIMIT), _MAX_LIMIT)

    def look_again(self) -> Steps[Any]:
        """Return an entry that was stored since the miss, or a tier's, or else the key."""
        entry = self.site.cache._peek(self.key)
        if entry is not self.key or not (tiers := self.site.cache._tiers):
            return entry
        if disk := tiers.disk:
            lookup = yield Step(disk.fetch, disk.async_fetch, [self.key])
            entry = lookup.response(self.key, self.site)
        if entry is self.key:
            entry = yield from fetch_remote(tiers, self.key, self.site)
        return entry

    def store(self, items: list[bytes], result: bytes, ttl: float, cost_ns: int) -> None:
        entry = list(map(_core.decode, items)), _core.decode(result)
        self.key._set_cost(cost_ns)
        store_unless_closed(self.site.cache, self.key, entry, ttl)

    def log_too_large(self, size: int) -> None:
        if not self.site.cache.closed:
            cause = f"its stream has reached {size} bytes, and the limit for one is {self.limit}"
            _core.log_too_large(self.site.cache._store, self.key, cause)

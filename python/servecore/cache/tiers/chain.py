"""A cache's tiers, in the order in which a miss asks them: the disk, and then Redis.

The disk is asked before single flight, which would cost as much as a hit from it. Redis is asked by
a flight's leader.
"""

import time
from typing import TYPE_CHECKING, Any

from servecore import _core
from servecore._core import Key, TierLookup
from servecore.cache.tiers.tier import Tier

if TYPE_CHECKING:
    from servecore.cache.tiers.disk.tier import DiskTier
    from servecore.cache.tiers.redis.tier import RedisTier


class Tiers:
    """The extension calls `get`, `write`, `refuse`, `wait_for_room`, `delete` and `close`."""

    def __init__(
        self, store: _core.Store, disk: "DiskTier | None", redis: "RedisTier | None"
    ) -> None:
        self._store, self.disk, self.redis = store, disk, redis
        self._all: tuple[Tier, ...] = tuple(tier for tier in (disk, redis) if tier)
        self._without_disk = (redis,) if redis else ()
        self.max_size = max(tier.max_size for tier in self._all)

    def disk_for(self, key: Key) -> "DiskTier | None":
        return None if key._skips_disk else self.disk

    def get(self, key: Key) -> Any:
        """Return the response, or the key itself if there is none."""
        response = disk.get(key, None) if (disk := self.disk_for(key)) else key
        if response is key and self.redis:
            lookup = self.redis.fetch([key])
            response = lookup.response(key, None)
            self.promote(lookup)
        return response

    def promote(self, lookup: TierLookup) -> None:
        """Copy to the disk what was taken from a lookup in Redis."""
        for key, encoding, ttl_ns, cost_ns in lookup.kept() if self.disk else ():
            if (disk := self.disk_for(key)) and len(encoding) <= disk.max_size:
                disk.write([key], [encoding], ttl_ns, cost_ns, lookup.log_position())

    def write(self, keys: list[Key], encodings: list[bytes], ttl_ns: int, cost_ns: int) -> bool:
        """Return whether the disk took all the responses."""
        is_held = False
        for tier in self._of(keys[0]):
            if max(map(len, encodings)) <= tier.max_size:
                is_held |= tier.write(keys, encodings, ttl_ns, cost_ns)
                continue
            for key, encoding in zip(keys, encodings, strict=True):
                if len(encoding) <= tier.max_size:
                    tier.write([key], [encoding], ttl_ns, cost_ns)
                else:
                    tier.refuse(key, len(encoding))
        return is_held

    def refuse(self, key: Key, size: int) -> None:
        for tier in self._of(key):
            tier.refuse(key, size)

    def wait_for_room(self) -> None:
        if self.disk:
            self.disk.wait_for_room()

    def delete(self, key: Key) -> bool:
        """The last tier goes first, or a concurrent lookup could promote its copy."""
        existed = [tier.delete(key) for tier in reversed(self._all)]
        self._save_undelivered()
        return any(existed)

    def invalidate(self, name: int | None) -> None:
        try:
            if self.disk:
                self.disk.invalidate(name)
        finally:
            (self.redis or self._store).invalidate(name)
        self._save_undelivered()

    def flush(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        return all([tier.flush(deadline - time.monotonic()) for tier in self._all])  # noqa: C419

    def close(self) -> None:
        for tier in self._all:
            tier.close()

    def _save_undelivered(self) -> None:
        if self.disk and self.redis and self.redis.undelivered():
            self.disk.fleet.save()

    def _of(self, key: Key) -> tuple[Tier, ...]:
        return self._without_disk if key._skips_disk else self._all

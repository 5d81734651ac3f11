"""The response cache."""

from servecore._core import Key
from servecore.cache.cache import Cache
from servecore.cache.memoize.audit import AuditWarning
from servecore.cache.stats import CacheInfo, DiskStats, RemoteStats, Stats
from servecore.cache.tiers.disk.settings import Disk
from servecore.cache.tiers.redis.settings import Redis

__all__ = [
    "AuditWarning",
    "Cache",
    "CacheInfo",
    "Disk",
    "DiskStats",
    "Key",
    "Redis",
    "RemoteStats",
    "Stats",
]

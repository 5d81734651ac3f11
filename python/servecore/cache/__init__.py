"""The response cache."""

from servecore._core import Key
from servecore.cache.cache import Cache
from servecore.cache.remote.settings import Redis
from servecore.cache.rows.audit import AuditWarning
from servecore.cache.stats import CacheInfo, RemoteStats, Stats

__all__ = ["AuditWarning", "Cache", "CacheInfo", "Key", "Redis", "RemoteStats", "Stats"]

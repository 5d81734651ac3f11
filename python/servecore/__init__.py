"""The core of an inference server, as a library."""

from servecore.cache import AuditWarning, Cache, CacheInfo, Key, Stats
from servecore.values import register_node

__version__ = "0.1.0"

__all__ = ["AuditWarning", "Cache", "CacheInfo", "Key", "Stats", "register_node"]

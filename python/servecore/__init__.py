"""The core of an inference server, as a library."""

from servecore.cache import Cache, CacheInfo, Key, Stats
from servecore.values import register_node

__all__ = ["Cache", "CacheInfo", "Key", "Stats", "register_node"]

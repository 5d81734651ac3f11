"""The response cache."""

from servecore._core import Key
from servecore.cache.cache import Cache
from servecore.cache.stats import CacheInfo, Stats

__all__ = ["Cache", "CacheInfo", "Key", "Stats"]

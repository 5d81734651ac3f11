"""Caches a function's answers by its arguments."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from servecore import _core
from servecore._core import Key
from servecore.cache.signature import CallSpec
from servecore.cache.stats import CacheInfo

Result_co = TypeVar("Result_co", covariant=True)


class Memoized(Protocol[Result_co]):
    """A memoized function. At run time it is a real function with these attributes."""

    __name__: str

    @property
    def __wrapped__(self) -> Callable[..., Result_co]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Result_co: ...
    def cache_info(self) -> CacheInfo: ...
    def cache_clear(self) -> None: ...


class Site(_core.CallSite):
    """One decorated function's place in a cache."""

    def __init__(self, cache: _core.CacheBase, spec: CallSpec) -> None:
        self.cache = cache
        self.spec = spec.identified()
        super().__init__(cache, self.spec)

    def cache_info(self) -> CacheInfo:
        """Return this function's hits and misses in this process."""
        hits, misses = self.counts()
        return CacheInfo(hits=hits, misses=misses)

    def cache_clear(self) -> None:
        """Remove this function's answers, for every instance, and reset `cache_info`."""
        model = None if callable(self.spec.model) else self.spec.model
        self.cache._store.invalidate_function(self.spec.identity, model)
        self.reset_counts()

    def dress(self, wrapper: Any, function: Callable[..., Any]) -> Any:
        """Make `wrapper` look like `function`, with our methods added."""
        # A callable object's __dict__ is its state, which the wrapper has no use for.
        updated = functools.WRAPPER_UPDATES if hasattr(function, "__code__") else ()
        functools.update_wrapper(wrapper, function, updated=updated)
        wrapper.cache_info = self.cache_info
        wrapper.cache_clear = self.cache_clear
        return wrapper


def memoize(site: Site, function: Callable[..., Any], ttl: float | None) -> Any:
    look_up = site.look_up

    def memoized(*args: Any, **kwargs: Any) -> Any:
        found = look_up(args, kwargs)
        if type(found) is not Key:
            return found
        response = function(*args, **kwargs)
        site.cache.put(found, response, ttl=ttl)
        return response

    return site.dress(memoized, function)

"""The wrappers that `Cache.memoize` returns."""

from collections.abc import Callable
from functools import partial
from typing import Any

from servecore._core import Key
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.call_spec import is_async
from servecore.cache.singleflight.compute import async_compute_once, compute_once


def wrap_whole(site: CallSite, function: Callable[..., Any], *, ttl: float | None) -> Any:
    look_up = site.look_up

    # `look_up` returns the response on a hit, and the key on a miss. The wrappers use `partial`
    # and not a lambda, because creating closure cells for the arguments would slow every hit.
    def memoized(*args: Any, **kwargs: Any) -> Any:
        found = look_up(args, kwargs)
        if type(found) is not Key:
            return found
        return compute_once(site.cache, found, partial(function, *args, **kwargs), ttl, site)

    async def async_memoized(*args: Any, **kwargs: Any) -> Any:
        found = look_up(args, kwargs)
        if type(found) is not Key:
            return found
        return await async_compute_once(
            site.cache, found, partial(function, *args, **kwargs), ttl, site
        )

    return async_memoized if is_async(function) else memoized

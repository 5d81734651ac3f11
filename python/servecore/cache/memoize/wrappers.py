"""The wrappers that `Cache.memoize` returns."""

from collections.abc import Callable
from functools import partial
from typing import Any

from servecore._core import Key
from servecore.cache.memoize.audit import Audit
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.call_spec import is_async, is_generator
from servecore.cache.memoize.changes import IsCurrent, watch_call
from servecore.cache.memoize.streams.wrappers import wrap_stream
from servecore.cache.singleflight.compute import async_compute_once, compute_once
from servecore.values.cuda_streams import Streams


def wrap_whole(
    site: CallSite, function: Callable[..., Any], *, ttl: float | None, audit: Audit
) -> Any:
    if is_generator(function):
        return wrap_stream(site, function, ttl=ttl, audit=audit)
    look_up, auditing = site.look_up, audit.share > 0
    cache, has_dependencies = site.cache, site.dependencies is not None

    # `look_up` returns the response on a hit, and the key on a miss. The wrappers use `partial`
    # and not a lambda, because creating closure cells for the arguments would slow every hit.
    def memoized(*args: Any, **kwargs: Any) -> Any:
        found = look_up(args, kwargs)
        if type(found) is not Key:
            return found
        is_current = watch_call(site, args, kwargs, None) if has_dependencies else None
        return compute_once(cache, found, partial(function, *args, **kwargs), ttl, site, is_current)

    def audited(*args: Any, **kwargs: Any) -> Any:
        found = look_up(args, kwargs)
        if type(found) is not Key and not audit.draw():
            return found
        call, is_current = partial(function, *args, **kwargs), watch_call(site, args, kwargs, None)
        if type(found) is Key:
            return compute_once(cache, found, call, ttl, site, is_current)
        return _compare(site, audit, found, call(), is_current)

    async def async_memoized(*args: Any, **kwargs: Any) -> Any:
        found = look_up(args, kwargs)
        if type(found) is not Key and not (auditing and audit.draw()):
            return found
        call = partial(function, *args, **kwargs)
        is_current = watch_call(site, args, kwargs, partial(site.digest, args, kwargs))
        if type(found) is Key:
            return await async_compute_once(cache, found, call, ttl, site, is_current)
        streams, recomputed = Streams(), await call()
        return _compare(site, audit, streams.carry(found), recomputed, is_current)

    return async_memoized if is_async(function) else audited if auditing else memoized


def _compare(
    site: CallSite, audit: Audit, served: object, recomputed: object, is_current: IsCurrent | None
) -> object:
    """Audit a hit, and return it."""
    if is_current is None or is_current():
        audit.report(
            site,
            1,
            not audit.matches(served, recomputed),
            what="a cached call",
            why="It may sample, or something that it depends on may have changed.",
            stacklevel=3,  # the caller of the memoized function
        )
    return served

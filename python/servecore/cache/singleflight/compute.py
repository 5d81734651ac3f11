"""Computes a missed response once, however many threads and tasks want it."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from servecore import _core
from servecore._core import CacheBase, CallSite, Key
from servecore.cache.singleflight.claims import NO_CLAIMS
from servecore.cache.singleflight.flight import Flight

# In this module, as in the native lookups, the key itself stands for "no response".


def compute_once(
    cache: CacheBase,
    key: Key,
    compute: Callable[[], Any],
    ttl: float | None,
    site: CallSite | None = None,
) -> Any:
    alone = False
    while True:
        own = Flight()
        try:
            with own:
                if not (others := own.claim((key,), alone=alone)):
                    return _share(own, key, _lead(cache, key, compute, ttl, site))
        finally:
            own.land()
        (other,) = others
        alone = not other.wait()
        if (response := _answer_from(other, key)) is not key:
            return response


async def async_compute_once(
    cache: CacheBase,
    key: Key,
    compute: Callable[[], Any],
    ttl: float | None,
    site: CallSite | None = None,
) -> Any:
    alone = False
    while True:
        own = Flight(in_task=True)
        try:
            with own:
                if not (others := own.claim((key,), alone=alone)):
                    return _share(own, key, await _async_lead(cache, key, compute, ttl, site))
        finally:
            own.land()
        (other,) = others
        alone = not await other.async_wait()
        if (response := _answer_from(other, key)) is not key:
            return response


def _lead(
    cache: CacheBase, key: Key, compute: Callable[[], Any], ttl: float | None, site: CallSite | None
) -> object:
    claims = cache._claims()
    with claims.taking([key]) if claims else NO_CLAIMS as busy:
        if claims and busy:
            claims.wait(busy)
        # Another flight may have landed between our miss and our claim.
        if (response := cache._peek(key)) is not key:
            return response
        if (remote := cache._remote) and (response := remote.get(key, site)) is not key:
            return response
        return store_unless_closed(cache, key, compute(), ttl)


async def _async_lead(
    cache: CacheBase, key: Key, compute: Callable[[], Any], ttl: float | None, site: CallSite | None
) -> object:
    claims = cache._claims()
    with claims.taking([key]) if claims else NO_CLAIMS as busy:
        if claims and busy:
            await claims.async_wait(busy)
        if (response := cache._peek(key)) is not key:
            return response
        if (remote := cache._remote) and (response := await remote.async_get(key, site)) is not key:
            return response
        made = compute()
        return store_unless_closed(
            cache, key, await made if inspect.isawaitable(made) else made, ttl
        )


def store_unless_closed(cache: CacheBase, key: Key, response: object, ttl: float | None) -> object:
    try:
        cache.put(key, response, ttl=ttl)
    except ValueError:
        if not cache.closed:  # closing it meanwhile is no reason to lose a finished answer
            raise
    return response


def _share(flight: Flight, key: Key, response: object) -> object:
    """Followers get an encoding, which is theirs even if the cache refused or evicts the entry."""
    if flight.close():
        flight.answers[key] = _core.encode(response)
    return response


def _answer_from(flight: Flight, key: Key) -> object:
    flight.raise_error()
    with contextlib.suppress(Exception):  # not delivered, or unreadable: a miss either way
        return _core.decode(flight.answers[key])
    return key

"""Computes a missed response once, however many threads and tasks want it."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from servecore import _core
from servecore._core import CacheBase, Key
from servecore.cache.flight import Flight, claim

# In this module, as in the native lookups, the key itself stands for "no response".


def compute_once(cache: CacheBase, key: Key, compute: Callable[[], Any], ttl: float | None) -> Any:
    own, others = claim([key])
    while own is None:
        (other,) = others
        if not other.wait():
            own = Flight([key])
        elif (response := _answer_from(other, key)) is not key:
            return response
        else:
            own, others = claim([key])
    with own:
        # Another flight may have landed between our miss and our claim.
        if (response := cache._peek(key)) is key:
            response = compute()
            cache.put(key, response, ttl=ttl)
        return _share(own, key, response)


async def async_compute_once(
    cache: CacheBase, key: Key, compute: Callable[[], Any], ttl: float | None
) -> Any:
    own, others = claim([key])
    while own is None:
        (other,) = others
        if not await other.async_wait():
            own = Flight([key])
        elif (response := _answer_from(other, key)) is not key:
            return response
        else:
            own, others = claim([key])
    with own:
        if (response := cache._peek(key)) is key:
            response = compute()
            if inspect.isawaitable(response):
                response = await response
            cache.put(key, response, ttl=ttl)
        return _share(own, key, response)


def _share(flight: Flight, key: Key, response: object) -> object:
    """Followers get an encoding, which is theirs even if the cache refused or evicts the entry."""
    if flight.close():
        flight.answers[key] = _core.encode(response)
    return response


def _answer_from(flight: Flight, key: Key) -> object:
    if flight.error is not None:
        raise flight.error
    with contextlib.suppress(Exception):  # not delivered, or unreadable: a miss either way
        return _core.decode(flight.answers[key])
    return key

"""Computes a missed response once, however many threads and tasks want it."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

from servecore import _core
from servecore._core import CacheBase, Key
from servecore.cache.flight import Flight

# In this module, as in the native lookups, the key itself stands for "no response".


def compute_once(cache: CacheBase, key: Key, compute: Callable[[], Any], ttl: float | None) -> Any:
    alone = False
    while True:
        own = Flight()
        try:
            with own:
                if not (others := own.claim((key,), alone=alone)):
                    # Another flight may have landed between our miss and our claim.
                    if (response := cache._peek(key)) is key:
                        response = _store(cache, key, compute(), ttl)
                    return _share(own, key, response)
        finally:
            own.land()
        (other,) = others
        alone = not other.wait()
        if (response := _answer_from(other, key)) is not key:
            return response


async def async_compute_once(
    cache: CacheBase, key: Key, compute: Callable[[], Any], ttl: float | None
) -> Any:
    alone = False
    while True:
        own = Flight(in_task=True)
        try:
            with own:
                if not (others := own.claim((key,), alone=alone)):
                    if (response := cache._peek(key)) is key:
                        made = compute()
                        made = await made if inspect.isawaitable(made) else made
                        response = _store(cache, key, made, ttl)
                    return _share(own, key, response)
        finally:
            own.land()
        (other,) = others
        alone = not await other.async_wait()
        if (response := _answer_from(other, key)) is not key:
            return response


def _store(cache: CacheBase, key: Key, response: object, ttl: float | None) -> object:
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

"""Single flight for one key: computes a missing response once, however many callers want it."""

from collections.abc import Callable, Collection
from typing import Any

from servecore import _core
from servecore._core import CacheBase, CallSite, Key
from servecore.cache.singleflight.claims import compute_claimed
from servecore.cache.singleflight.flight import NO_URGENCY, Flight, Urgency
from servecore.cache.singleflight.rules import single_flight
from servecore.cache.singleflight.steps import Step, Steps, run_async, run_blocking
from servecore.cache.tiers.chain import Tiers

# `set_cost(key, ns)` is for a `compute` that knows how much of its time was spent waiting.
set_cost = Key._set_cost
# `skip_disk(key)` is for a new key whose answer may depend on something that is not in it.
skip_disk = Key._skip_disk
# `peek(cache, key)` looks in memory again, without counting. It returns the key if it is missing.
peek = CacheBase._peek


def compute_once(
    cache: CacheBase,
    key: Key,
    compute: Callable[[], Any],
    ttl: float | None,
    site: CallSite | None = None,
    is_current: Callable[[], bool] | None = None,
    urgency: Urgency = NO_URGENCY,
) -> Any:
    """Return the response for a key that has just missed in the local cache.

    It comes from another caller, from a tier, or from `compute()`. If the key belongs to
    a memoized function, `site` is that function's call site, which counts a tier's hit.

    `is_current()` says whether the request still has this key. If it does not, just before or just
    after `compute()`, the response goes to this caller alone, and is not stored.
    """
    disk = (tiers := cache._tiers) and tiers.disk_for(key)
    if disk and (response := disk.get(key, site)) is not key:
        return response
    miss = _KeyMiss(cache, key, compute, ttl, site, is_current)
    run_blocking(single_flight(miss, False, (), urgency))
    return miss.response


async def async_compute_once(
    cache: CacheBase,
    key: Key,
    compute: Callable[[], Any],
    ttl: float | None,
    site: CallSite | None = None,
    is_current: Callable[[], bool] | None = None,
    urgency: Urgency = NO_URGENCY,
) -> Any:
    """Like `compute_once`, without blocking the event loop. `compute` may be async."""
    disk = (tiers := cache._tiers) and tiers.disk_for(key)
    if disk and (response := (await disk.async_fetch([key])).response(key, site)) is not key:
        return response
    miss = _KeyMiss(cache, key, compute, ttl, site, is_current)
    await run_async(single_flight(miss, True, (), urgency))
    return miss.response


def fetch_remote(tiers: Tiers, key: Key, site: CallSite | None) -> Steps[Any]:
    """Return Redis's response. If there is none, return the key itself, ready to be computed."""
    if redis := tiers.redis:
        lookup = yield Step(redis.fetch, redis.async_fetch, [key])
        if (response := lookup.response(key, site)) is not key:
            tiers.promote(lookup)
            return response
    yield from wait_for_room(tiers)
    key._set_cost(None)  # the lookups are no part of it
    return key


def wait_for_room(tiers: Tiers) -> Steps[None]:
    """Keep a job from computing faster than the disk can write, so that storing never waits."""
    if (disk := tiers.disk) and disk.is_full():
        yield Step(disk.wait_for_room, disk.async_wait_for_room)


def store_unless_closed(cache: CacheBase, key: Key, response: object, ttl: float | None) -> object:
    """Store and return a response. The caller still gets it if the cache was closed meanwhile."""
    try:
        cache._put_without_waiting(key, response, ttl=ttl)
    except ValueError:
        if not cache.closed:
            raise
    return response


class _KeyMiss:
    """The `Miss` of a call that wants one key."""

    __slots__ = (
        "_cache",
        "_compute",
        "_is_current",
        "_key",
        "_site",
        "_ttl",
        "missing",
        "response",
    )

    response: object

    def __init__(
        self,
        cache: CacheBase,
        key: Key,
        compute: Callable[[], Any],
        ttl: float | None,
        site: CallSite | None,
        is_current: Callable[[], bool] | None,
    ) -> None:
        self._cache, self._key, self._compute = cache, key, compute
        self._ttl, self._site, self._is_current = ttl, site, is_current
        self.missing: Collection[Key] = (key,)

    def lead(self, flight: Flight) -> Steps[None]:
        if self._cache._shared is None:  # a shortcut, since every miss pays for this call
            return self._obtain(flight, flight.keys)
        return compute_claimed(self._cache, flight, self._obtain)

    def follow(self, flight: Flight, keys: list[Key]) -> None:
        try:
            self.response = _core.decode(flight.answers[self._key])
        except Exception:  # the answer is absent or unreadable, so the key stays missing
            return
        self.missing = ()

    def _obtain(self, flight: Flight, keys: Collection[Key]) -> Steps[None]:
        cache, key = self._cache, self._key
        # Another flight may have stored the response since our miss. Lookups return the key
        # itself when they find nothing.
        response = cache._peek(key)
        if response is key and (tiers := cache._tiers):
            response = yield from fetch_remote(tiers, key, self._site)
        if response is key:
            is_current = self._is_current
            was_current = is_current is None or is_current()
            response = yield self._compute
            if is_current is not None and not (was_current and is_current()):
                self.response, self.missing = response, ()
                return  # the flight has no answer, so its followers start again
            store_unless_closed(cache, key, response, self._ttl)
        # Followers decode their own copies, even if the cache refused or has evicted the entry.
        if flight.close():
            flight.answers[key] = _core.encode(response)
        self.response, self.missing = response, ()

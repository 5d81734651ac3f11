"""Single flight among the processes that share a cache.

A process claims each key that it is computing by locking one byte of the cache's file, so the
kernel releases the claims of a process that dies. No answer or error is passed between processes.
A waiter looks in the cache again once the claim is gone, and computes the key if it finds nothing.
"""

import time
from collections.abc import Callable, Collection, Iterator

from servecore._core import CacheBase, Key, Store
from servecore.cache.singleflight.flight import Flight, time_left
from servecore.cache.singleflight.steps import Step, Steps

# The kernel keeps a file's locks in a list, so one call computes any further keys unclaimed.
_MAX_CLAIMS = 1024

# Obtains some of a flight's keys. It must look in the cache before it computes them.
Compute = Callable[[Flight, Collection[Key]], Steps[None]]


def compute_claimed(cache: CacheBase, flight: Flight, compute: Compute) -> Steps[None]:
    """Run `compute` on all of a flight's keys, coordinating with other processes if need be."""
    claims = cache._claims()
    return compute(flight, flight.keys) if claims is None else claims.compute(flight, compute)


class Claims:
    """The claims on one shared store. A wait for other processes ends after `timeout` seconds."""

    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout

    def compute(self, flight: Flight, compute: Compute) -> Steps[None]:
        """Compute the keys that can be claimed, and then wait for those of other processes."""
        ours: list[Key] = []
        theirs: list[Key] = []
        try:
            for key in flight.keys:
                ours.append(key)  # first, so that an interrupt cannot leak the claim
                if len(ours) <= _MAX_CLAIMS and not self._store.claim(_claim_id(key)):
                    theirs.append(ours.pop())
            if ours:
                yield from compute(flight, ours)
        finally:
            for key in ours[:_MAX_CLAIMS]:
                self._store.unclaim(_claim_id(key))
        # Our claims are released by now, so two processes never wait for each other.
        if theirs:
            yield Step(self._wait, self._async_wait, theirs, flight.urgency.deadline)
            yield from compute(flight, theirs)

    def _wait(self, keys: list[Key], deadline: float) -> None:
        for pause in self._pauses(keys, deadline):
            time.sleep(pause)

    async def _async_wait(self, keys: list[Key], deadline: float) -> None:
        import asyncio  # here, to keep `import servecore` quick

        for pause in self._pauses(keys, deadline):
            await asyncio.sleep(pause)

    def _pauses(self, keys: list[Key], deadline: float) -> Iterator[float]:
        """Yield the seconds to sleep between polls, until the keys are free or time is up.

        A pause is a twentieth of the wait so far, so polling adds about 5% to the wait at most.
        """
        start = time.monotonic()
        for key in keys:
            while self._store.is_claimed_elsewhere(_claim_id(key)):
                if (waited := time.monotonic() - start) >= self._timeout:
                    return
                yield min(max(waited / 20, 1e-4), 0.02, time_left(deadline))


def _claim_id(key: Key) -> int:
    return key._digest % 2**64

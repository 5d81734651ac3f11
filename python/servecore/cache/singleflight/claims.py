"""Single flight among the processes that share a cache.

A process claims the keys that it is computing. The kernel ends a claim with its process, and a
waiter simply looks again afterwards, and computes for itself if it finds nothing.
"""

import contextlib
import time
from collections.abc import Iterable, Iterator

from servecore._core import Key, Store

_MOST_CLAIMS = 1024  # of one call; the kernel keeps a file's locks in a list

NO_CLAIMS: contextlib.nullcontext[list[Key]] = contextlib.nullcontext([])  # for a private cache


class Claims:
    def __init__(self, store: Store, timeout: float) -> None:
        self._store, self._timeout = store, timeout

    @contextlib.contextmanager
    def taking(self, keys: Iterable[Key]) -> Iterator[list[Key]]:
        """Claim what is free until the block ends, and yield the keys that others have."""
        taken: list[Key] = []
        busy: list[Key] = []
        try:
            for key in keys:
                if len(taken) < _MOST_CLAIMS:
                    taken.append(key)
                    if not self._store.claim(key._digest % 2**64):
                        busy.append(taken.pop())
            yield busy
        finally:
            for key in taken:
                self._store.unclaim(key._digest % 2**64)

    def wait(self, keys: list[Key]) -> None:
        for pause in self._pauses(keys):
            time.sleep(pause)

    async def async_wait(self, keys: list[Key]) -> None:
        import asyncio  # slow to import, and loaded already wherever this runs

        for pause in self._pauses(keys):
            await asyncio.sleep(pause)

    def _pauses(self, keys: list[Key]) -> Iterator[float]:
        """Each is a twentieth of the wait so far, so polling adds little to it."""
        start = time.monotonic()
        for key in keys:
            while self._store.is_claimed_elsewhere(key._digest % 2**64):
                if (waited := time.monotonic() - start) >= self._timeout:
                    return
                yield min(max(waited / 20, 1e-4), 0.02)

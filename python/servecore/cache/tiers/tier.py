"""What the disk and Redis tiers share: the interface, the counters and the background threads."""

import abc
import atexit
import functools
import logging
import os
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from servecore import _core
from servecore._core import Key, TierLookup
from servecore.cache.tiers.write_queue import Batch, QueueLimits, WriteQueue
from servecore.extras import imported

_ASYNC_THREADS = 8
_CLOSE_SECONDS = 5

Jobs = dict[str, tuple[Callable[[], object], float]]  # each with the pause between its runs

_open_tiers: weakref.WeakSet["Tier"] = weakref.WeakSet()


class Tier(abc.ABC):
    """A slower store behind a local store. A failure of it is a miss, or a dropped write.

    It is asked only for keys that the local store has already counted as misses. Taking a response
    from a lookup stores it locally, and turns those misses into hits.
    """

    log: logging.Logger
    max_size: int  # of an encoding
    _async_timeout = float("inf")  # an async lookup that waits longer for a thread is a miss

    def __init__(
        self, owner: object, store: _core.Store, codec: _core.TierCodec, limits: QueueLimits
    ) -> None:
        """`owner` is the cache. The tier closes itself once the cache is garbage collected."""
        self._owner, self._store, self._codec = weakref.ref(owner), store, codec
        self._write_queue = WriteQueue(self._write_batch, limits)

    @abc.abstractmethod
    def write(self, keys: list[Key], encodings: list[bytes], ttl_ns: int, cost_ns: int) -> bool:
        """Queue the responses for keys that have one scope, without waiting.

        Returns whether this host now holds them, which only the disk can say.
        """

    @abc.abstractmethod
    def delete(self, key: Key) -> bool:
        """Remove a key's entry, and return whether it was stored or queued."""

    @abc.abstractmethod
    def invalidate(self, name: int | None) -> None:
        """Invalidate one name, or everything if `name` is None."""

    @abc.abstractmethod
    def flush(self, timeout: float) -> bool:
        """Wait for the queue. Return whether every change since the last flush was stored."""

    @abc.abstractmethod
    def _read(self, lookup: TierLookup) -> None:
        """Pass the lookup the values that the tier has for it."""

    @abc.abstractmethod
    def _write_batch(self, batch: Batch) -> int:
        """Return how many values could not be stored."""

    @abc.abstractmethod
    def _too_large(self) -> str:
        """Say what limits `max_size`."""

    @abc.abstractmethod
    def _jobs(self) -> Jobs:
        """Return what to repeat in the background, each on a thread of its own."""

    @abc.abstractmethod
    def _disconnect(self) -> None: ...

    def fetch(self, keys: list[Key]) -> TierLookup:
        lookup = self._codec.lookup(keys)
        self._read(lookup)
        return lookup

    async def async_fetch(self, keys: list[Key]) -> TierLookup:
        """Like `fetch`, without blocking the event loop."""
        lookup, deadline = self._codec.lookup(keys), time.monotonic() + self._async_timeout

        def read_unless_late() -> None:
            if time.monotonic() < deadline:
                self._read(lookup)

        if self._may_answer(lookup):
            await self._in_thread(read_unless_late)
        return lookup

    def refuse(self, key: Key, size: int) -> None:
        """Count and log a response that is larger than `max_size`."""
        if _core.valid_scope(self._store, key):
            self._write_queue.count_dropped(1)
            _core.log_too_large(self._store, key, f"it takes {size} bytes, and {self._too_large()}")

    def finish_writes(self) -> None:
        """Flush, for a cache or a process that is ending."""
        self.flush(_CLOSE_SECONDS)

    def close(self) -> None:
        if self._stopped.is_set():
            return
        self.finish_writes()
        self._stopped.set()
        _open_tiers.discard(self)
        self._write_queue.stop()
        self._pool.shutdown(wait=False)
        for thread in self._background:
            if thread is not threading.current_thread():
                thread.join(_CLOSE_SECONDS)
        self._disconnect()

    def _may_answer(self, lookup: TierLookup) -> bool:
        """Whether `_read` is worth a thread. It must not block."""
        return True

    async def _in_thread(self, job: Callable[[], None]) -> None:
        import asyncio  # here, to keep `import servecore` quick

        try:
            future = self._pool.submit(job)
        except RuntimeError:  # the cache was closed, or the interpreter is exiting
            return
        await asyncio.wrap_future(future)

    def _counts(self) -> dict[str, Any]:
        (hits, misses, errors), queue = self._codec.counts(), self._write_queue
        return {
            "hits": hits,
            "misses": misses,
            "errors": errors,
            "writes": queue.written,
            "dropped_writes": queue.dropped,
            "queued_bytes": queue.queued_bytes,
        }

    def _start(self) -> None:
        self._stopped = threading.Event()
        self._pool = ThreadPoolExecutor(_ASYNC_THREADS, f"{self._thread_name}-get")
        self._background = [
            threading.Thread(
                target=self._repeat, args=job, name=f"{self._thread_name}-{name}", daemon=True
            )
            for name, job in self._jobs().items()
        ]
        for thread in self._background:
            thread.start()
        _open_tiers.add(self)
        _watch_worker_exit(os.getpid())

    @property
    def _thread_name(self) -> str:
        return self.log.name.replace(".", "-")

    def _repeat(self, job: Callable[[], object], pause: float) -> None:
        while not self._stopped.wait(pause):
            self._run_and_log_errors(job)

    def _close_if_abandoned(self) -> bool:
        if is_abandoned := self._owner() is None:
            self.close()
        return is_abandoned

    def _run_and_log_errors(self, job: Callable[[], object]) -> None:
        try:
            job()
        except TimeoutError:  # a stopped process holds the shared store's lock; the job is retried
            pass
        except Exception:
            self.log.exception("a background task of the cache failed, and will be tried again")

    def _restart_in_child(self) -> None:
        self._write_queue.reset()
        self._codec.reset_counts()
        self._start()


def _restart_all() -> None:
    for tier in list(_open_tiers):
        tier._restart_in_child()


@functools.lru_cache(maxsize=1)
def _watch_worker_exit(pid: int) -> None:
    """A forked `multiprocessing` worker skips `atexit`, and drops its finalizers as it starts."""
    if util := imported("multiprocessing.util"):

        def register(_: object) -> None:
            util.Finalize(None, _finish_all_writes, exitpriority=-100)

        register(None)
        util.register_after_fork(_finish_all_writes, register)


def _finish_all_writes() -> None:
    for tier in list(_open_tiers):
        tier.finish_writes()


def _close_all() -> None:
    for tier in list(_open_tiers):
        tier.close()


os.register_at_fork(after_in_child=_restart_all)
atexit.register(_close_all)

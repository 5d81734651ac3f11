"""Frees the memory of closed models that is in reference cycles, as a module's globals are.

Only a full garbage collection does that. It can hold the GIL for hundreds of milliseconds, so it
runs only for a large model, or after the process has grown: a model may load its weights late.
"""

import gc
import mmap
import threading
import traceback
from collections.abc import Iterator

from servecore.models import forks
from servecore.models.lifecycle.loaded_version import LoadedVersion

LARGE_BYTES = 8 << 20


class Collector:
    """Decides when to collect. Call it with no lock held: a collection runs any finaliser."""

    def __init__(self) -> None:
        self._is_large: dict[LoadedVersion, bool] = {}  # the versions that are not yet closed
        self._is_due = False
        self._lowest = resident_bytes()  # the least that was seen since the last collection
        self._new_lock()
        forks.repair_in_child(self, Collector._new_lock)

    def threshold(self, *, is_large: bool) -> int:
        """Return the process's size at which a load that begins now counts as large."""
        return 0 if is_large else self._measure() + LARGE_BYTES

    def loaded(self, loaded: LoadedVersion, threshold: int) -> None:
        self._is_large[loaded] = self._measure() >= threshold

    def closed(self, loaded: LoadedVersion) -> bool:
        """Return False for a version that `loaded` was not told of, as it leaves no cycles."""
        with self._lock:
            is_large = self._is_large.pop(loaded, None)
            self._is_due |= bool(is_large)
        return is_large is not None

    def collect(self, *, after_last: bool = False) -> None:
        """Collect if it is worth it. With `after_last`, do so only if every version is closed."""
        with self._lock:
            if after_last and self._is_large:
                return
            if self._is_due or self._measure() - self._lowest >= LARGE_BYTES:
                self._is_due = False
                gc.collect()
                self._lowest = resident_bytes()

    def collect_failed_load(self, error: BaseException, threshold: int) -> None:
        with self._lock:
            if self._measure() >= threshold:
                _release_frames(error)
                self._is_due = True
            self.collect()

    def _measure(self) -> int:
        now = resident_bytes()
        self._lowest = min(self._lowest, now)
        return now

    def _new_lock(self) -> None:
        # Held while collecting, since `gc.collect` does nothing if another thread is inside it.
        self._lock = threading.RLock()


def resident_bytes() -> int:
    try:
        with open("/proc/self/statm", "rb") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
    except OSError:
        return 0


def _release_frames(error: BaseException) -> None:
    """Turn tracebacks into notes. Even a frame whose locals are cleared holds its globals."""
    for each in error_chain(error):
        if each.__traceback__:
            each.add_note("Raised at:\n" + "".join(traceback.format_tb(each.__traceback__)))
            each.__traceback__ = None
        if isinstance(each, AttributeError):
            each.obj = None  # it is often the model


def error_chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield an error, and then each error that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__

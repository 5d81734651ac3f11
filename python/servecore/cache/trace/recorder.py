"""Moves a store's sampled requests into a trace file."""

import contextlib
import os
import threading
from collections.abc import Iterator

import numpy as np

from servecore import _core
from servecore.cache.trace.format import RECORD, Totals, write_trace
from servecore.cache.trace.sampler import Sampler

_POLL_SECONDS = 0.005


@contextlib.contextmanager
def record(
    store: _core.Store, path: str | os.PathLike[str], max_size: int
) -> Iterator[threading.Event]:
    """Record during the block, and then write the trace, even after an exception.

    Yields an event that is set if the trace fills before then.
    """
    sampler, ended, pid = Sampler(max_size), threading.Event(), os.getpid()
    with contextlib.closing(_core.Recording(store)) as recording, open(path, "wb") as file:
        thread = threading.Thread(
            target=_take, args=(recording, sampler, ended), name="servecore-record", daemon=True
        )
        thread.start()
        try:
            yield ended
        finally:
            if os.getpid() == pid:  # a forked child leaves the file to its parent
                ended.set()
                thread.join()
                write_trace(sampler.trace(store.counters(None)["capacity"]), file)


def _take(recording: _core.Recording, sampler: Sampler, ended: threading.Event) -> None:
    is_last = False
    while not is_last:
        is_last = ended.wait(_POLL_SECONDS)
        records, totals = recording.take(sampler.shift)
        is_last |= not sampler.add(np.frombuffer(records, RECORD), Totals(*totals))
    recording.stop()
    ended.set()

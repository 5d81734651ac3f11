"""Counts each version's requests, in this process or in a folder that several workers share."""

import contextlib
import ctypes
import dataclasses
import hashlib
import mmap
import os
import shutil
import threading
import time
import weakref
from collections.abc import Collection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from servecore._core import add_counts

# Indexes into a version's counters. A hit changes only the first three.
# COMPUTED counts the successful requests that ran the model. MISSES counts those among them that
# looked in the cache first.
HITS, HIT_NS, LAST_AT, COMPUTED, COMPUTED_NS, MISSES, MISS_NS = range(7)
ROWS, EXECUTIONS, QUEUE_NS, COMPUTE_NS, FAILURE_NS, LOAD_NS = range(7, 13)
REJECTED, CANCELED, BACKEND, OTHER = range(13, 17)
_REASONS = {"REJECTED": REJECTED, "CANCELED": CANCELED, "BACKEND": BACKEND, "OTHER": OTHER}
# PENDING is how many requests wait now, so it counts only while the process _PID lives.
PENDING, _PID, _BATCHES = range(17, 20)
# From _BATCHES on, each batch size up to this one has a count and a time.
_MAX_BATCH_SIZE = 1024
_BYTES = 8 * (_BATCHES + 2 * _MAX_BATCH_SIZE)

# How many of a model's retired versions keep their counters. Another worker may still serve them.
_MAX_RETIRED_VERSIONS = 16

Counters = memoryview  # of int64s; add to them with `_core.add_counts`, which is thread-safe


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class RequestStats:
    """One version's requests. A hit counts as a success, but not as an execution."""

    successes: int
    success_ns: int
    failures: dict[str, int]  # by Triton's reasons: REJECTED, CANCELED, BACKEND and OTHER
    failure_ns: int
    hits: int
    hit_ns: int
    misses: int
    miss_ns: int  # the time that misses spent in cache lookups and inserts
    executions: int  # a batch of requests is one
    inferences: int  # rows that were executed
    queue_ns: int
    compute_ns: int  # each request counts the whole time of its batch
    load_ns: int
    last_request: float | None  # in seconds since the epoch
    pending: int = 0  # requests that are waiting for an instance
    # For each batch size in rows, how many such batches ran, and their total nanoseconds.
    batches: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)


def count_batch(counters: Counters, size: int, succeeded: int, elapsed_ns: int) -> None:
    """Count a batch of `size` rows, of which `succeeded` were in requests that did not fail."""
    add_counts(counters, EXECUTIONS, 1, ROWS, succeeded)
    if size <= _MAX_BATCH_SIZE:
        index = _BATCHES + 2 * (size - 1)
        add_counts(counters, index, 1, index + 1, elapsed_ns)


class StatsRegistry:
    """With a folder, each worker keeps each version's counters in a small file of its own."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._local: dict[str, dict[int, Counters]] = {}
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def open(self, name: str, version: int, *, serving: Collection[int]) -> Counters:
        """Return a version's counters. A version that is loaded again keeps the same ones."""
        with self._lock:
            versions = self._local.setdefault(name, {})
            retired = [old for old in versions if old not in serving and old != version]
            for old in retired[:-_MAX_RETIRED_VERSIONS]:
                del versions[old]
                if self._folder:
                    shutil.rmtree(self._folder_of(name, old), ignore_errors=True)
            if version not in versions:
                versions[version] = self._new(name, version)
                versions[version][_PID] = os.getpid()
            return versions[version]

    def read(self, name: str, version: int, local: Counters) -> RequestStats:
        """Sum the counters of every worker. `local` are those of this process."""
        by_worker = [np.asarray(local)]
        if self._folder:
            by_worker = _read_files(self._folder_of(name, version)) or by_worker
        sums, highest = np.sum(by_worker, axis=0), np.max(by_worker, axis=0)
        total, last_at = sums[:_BATCHES].tolist(), int(highest[LAST_AT])
        by_size = sums[_BATCHES:].reshape(-1, 2)
        return RequestStats(
            successes=total[HITS] + total[COMPUTED],
            success_ns=total[HIT_NS] + total[COMPUTED_NS],
            failures={reason: total[index] for reason, index in _REASONS.items()},
            failure_ns=total[FAILURE_NS],
            hits=total[HITS],
            hit_ns=total[HIT_NS],
            misses=total[MISSES],
            miss_ns=total[MISS_NS],
            executions=total[EXECUTIONS],
            inferences=total[ROWS],
            queue_ns=total[QUEUE_NS],
            compute_ns=total[COMPUTE_NS],
            load_ns=int(highest[LOAD_NS]),
            last_request=time.time() - (time.perf_counter_ns() - last_at) / 1e9
            if last_at
            else None,
            pending=sum(int(c[PENDING]) for c in by_worker if c[PENDING] and _lives(c[_PID])),
            batches={
                int(index) + 1: (int(by_size[index, 0]), int(by_size[index, 1]))
                for index in np.flatnonzero(by_size[:, 0])
            },
        )

    def _new(self, name: str, version: int) -> Counters:
        if not self._folder:
            return memoryview(bytearray(_BYTES)).cast("q")
        folder = self._folder_of(name, version)
        folder.mkdir(exist_ok=True)
        # A file outlives its worker, so that the totals never fall.
        with open(folder / os.urandom(8).hex(), "x+b", buffering=0) as file:
            file.write(bytes(_BYTES))
            return _map(file.fileno())

    def _folder_of(self, name: str, version: int) -> Path:
        assert self._folder is not None
        return self._folder / f"v2-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}-{version}"


def _map(fd: int) -> Counters:
    """Before Python 3.13, `mmap.mmap` keeps a descriptor open for as long as its mapping."""
    libc, size = ctypes.CDLL(None, use_errno=True), ctypes.c_size_t(_BYTES)
    libc.mmap.restype = ctypes.c_ssize_t
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if (address := libc.mmap(None, size, access, mmap.MAP_SHARED, fd, ctypes.c_long(0))) == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    memory = (ctypes.c_ubyte * _BYTES).from_address(address)
    weakref.finalize(memory, libc.munmap, ctypes.c_void_p(address), size).atexit = False
    return memoryview(memory).cast("B").cast("q")


def _read_files(folder: Path) -> list[NDArray[np.int64]]:
    by_worker = []
    for path in folder.glob("*"):
        with contextlib.suppress(OSError):  # it is being removed
            if len(data := path.read_bytes()) == _BYTES:  # or else it is being made
                by_worker.append(np.frombuffer(data, np.int64))
    return by_worker


def _lives(pid: int) -> bool:
    return os.path.exists(f"/proc/{pid}")

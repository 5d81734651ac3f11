"""Counts each version's requests, in this process or in a folder that several workers share."""

import contextlib
import dataclasses
import hashlib
import mmap
import os
import shutil
import struct
import threading
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

# A tally's places. A hit changes only the first three.
HITS, HIT_NS, LAST_AT, OTHER_SUCCESSES, OTHER_NS, MISSES, MISS_NS = range(7)
ROWS, EXECUTIONS, QUEUE_NS, COMPUTE_NS, FAILURE_NS, LOAD_NS = range(7, 13)
REJECTED, CANCELED, BACKEND, OTHER = range(13, 17)
_REASONS = {"REJECTED": REJECTED, "CANCELED": CANCELED, "BACKEND": BACKEND, "OTHER": OTHER}
_LAYOUT = struct.Struct("17q")

_RETIRED_KEPT = 16  # for each model, since another worker may still serve them

Tally = Any  # a list of ints, or a view of a file; one `+=` on either is atomic under the GIL


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class RequestStats:
    """One version's requests. A hit is a success, and no execution."""

    successes: int
    success_ns: int
    failures: dict[str, int]  # by Triton's reasons: REJECTED, CANCELED, BACKEND and OTHER
    failure_ns: int
    hits: int
    hit_ns: int
    misses: int
    miss_ns: int  # looking up and inserting
    executions: int
    inferences: int  # rows that were executed
    queue_ns: int
    compute_ns: int
    load_ns: int
    last_request: float | None  # as time.time() has it


class Tallies:
    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._ours: dict[str, dict[int, Tally]] = {}
        if folder:
            folder.mkdir(parents=True, exist_ok=True)

    def open(self, name: str, version: int, *, serving: Collection[int]) -> Tally:
        """A reload carries on with its version's tally."""
        with self._lock:
            versions = self._ours.setdefault(name, {})
            retired = [old for old in versions if old not in serving and old != version]
            for old in retired[:-_RETIRED_KEPT]:
                del versions[old]
                if self._folder:
                    shutil.rmtree(self._place(name, old), ignore_errors=True)
            if version not in versions:
                versions[version] = self._new(name, version)
            return versions[version]

    def read(self, name: str, version: int, ours: Tally) -> RequestStats:
        tallies = [tuple(ours)]
        if self._folder:
            tallies = _read_files(self._place(name, version)) or tallies
        places = list(zip(*tallies, strict=True))
        total, last_at = [sum(place) for place in places], max(places[LAST_AT])
        return RequestStats(
            successes=total[HITS] + total[OTHER_SUCCESSES],
            success_ns=total[HIT_NS] + total[OTHER_NS],
            failures={reason: total[place] for reason, place in _REASONS.items()},
            failure_ns=total[FAILURE_NS],
            hits=total[HITS],
            hit_ns=total[HIT_NS],
            misses=total[MISSES],
            miss_ns=total[MISS_NS],
            executions=total[EXECUTIONS],
            inferences=total[ROWS],
            queue_ns=total[QUEUE_NS],
            compute_ns=total[COMPUTE_NS],
            load_ns=max(places[LOAD_NS]),
            last_request=time.time() - (time.perf_counter_ns() - last_at) / 1e9
            if last_at
            else None,
        )

    def _new(self, name: str, version: int) -> Tally:
        if not self._folder:
            return list(_LAYOUT.unpack(bytes(_LAYOUT.size)))
        place = self._place(name, version)
        place.mkdir(exist_ok=True)
        # A file outlives its worker, so that the totals never fall.
        with open(place / os.urandom(8).hex(), "x+b", buffering=0) as file:
            file.write(bytes(_LAYOUT.size))
            return memoryview(mmap.mmap(file.fileno(), _LAYOUT.size)).cast("q")

    def _place(self, name: str, version: int) -> Path:
        assert self._folder is not None
        return self._folder / f"v1-{hashlib.sha256(os.fsencode(name)).hexdigest()[:32]}-{version}"


def _read_files(place: Path) -> list[tuple[int, ...]]:
    tallies = []
    for path in place.glob("*"):
        with contextlib.suppress(OSError, struct.error):  # being made or removed
            tallies.append(_LAYOUT.unpack(path.read_bytes()))
    return tallies

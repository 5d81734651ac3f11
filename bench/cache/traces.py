"""Real traces of requests, and their replay through a cache.

SERVECORE_TRACES names a folder of files such as `web07.txt.xz`, in which each line is `id size`.
A trace whose sizes are all equal gets responses of 1,536 bytes.
"""

import dataclasses
import lzma
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np

import servecore as sc
from bench.harness.timing import require

RESPONSE_BYTES = 1536


@dataclasses.dataclass(frozen=True)
class Trace:
    name: str
    ids: list[int]
    sizes: dict[int, int]  # of each id's response
    has_sizes: bool

    def share_of_bytes(self, share: float) -> int:
        return int(sum(self.sizes.values()) * share)


def load_traces() -> list[Trace]:
    if "SERVECORE_TRACES" not in os.environ:
        print("skipped: SERVECORE_TRACES names no folder of traces.", file=sys.stderr)
        return []
    paths = sorted(Path(os.environ["SERVECORE_TRACES"]).glob("*.txt.xz"))
    require(paths, "SERVECORE_TRACES has files named *.txt.xz")
    return list(map(load, paths))


def load(path: Path) -> Trace:
    with lzma.open(path, "rt") as file:
        ids, sizes = np.loadtxt(file, np.int64).T.tolist()
    if not (has_sizes := len(set(sizes)) > 1):
        sizes = [RESPONSE_BYTES] * len(ids)
    return Trace(path.name.split(".")[0], ids, dict(zip(ids, sizes, strict=True)), has_sizes)


def misses_in(
    cache: sc.Cache, trace: Trace, cost: Callable[[int], float] | None = None
) -> list[int]:
    """Looks up each request, stores it if it misses, and returns the ids that missed.

    Without `cost`, the cache measures each miss, which then takes almost no time.
    """
    payload, missed = np.zeros(max(trace.sizes.values()), np.uint8), []
    for number in trace.ids:
        key, size = cache.key(number, model="m"), trace.sizes[number]
        if (answer := cache.get(key, copy=size < 1 << 16)) is None:
            cache.put(key, payload[:size], cost=cost and cost(number))
            missed.append(number)
        else:
            require(len(answer) == size, "a hit is the response stored")
            del answer
    return missed

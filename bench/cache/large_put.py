"""How much one large entry evicts from a cache of small entries.

A 256 MiB cache is filled with 4 KiB responses. They are then read in a shuffled order, so entries
that are adjacent in memory are far apart in LRU order. One 8 MiB put follows. The figure is the
space that the evicted entries took, including bookkeeping, in the worst of a few shuffles.
"""

import random
from collections.abc import Iterator

import servecore as sc
from bench.cache.contenders import same
from bench.harness.table import KIB, MIB, Row, byte_size
from bench.harness.timing import require
from bench.harness.workloads import blank_response, fill, numbered_request

SIZE = 256 * MIB
LARGE = 8 * MIB
LIMIT = 32 * MIB
SHUFFLES = 3


def measure() -> Iterator[Row]:
    evicted = max(evicted_bytes(seed) for seed in range(SHUFFLES))
    yield Row(
        f"evicted by one {byte_size(LARGE)} put",
        byte_size(evicted),
        f"{byte_size(LARGE)} (ideal LRU)",
        f"{evicted / LARGE:.2f}x as much",
        f"<= {byte_size(LIMIT)}",
        evicted <= LIMIT,
    )


def evicted_bytes(seed: int) -> float:
    cache = sc.Cache(SIZE)
    held = fill(cache, blank_response(4 * KIB))
    for number in random.Random(seed).sample(held, len(held)):
        key = cache.key(numbered_request(number), model="m", version=1)
        require(cache.get(key) is not None, "every small entry is held")

    before = cache.stats()
    key, response = cache.key(numbered_request(-1), model="m", version=1), blank_response(LARGE)
    cache.put(key, response)
    require(same(cache.get(key), response), "the large entry is stored")
    return (before.entries + 1 - len(cache)) * before.used_bytes / before.entries

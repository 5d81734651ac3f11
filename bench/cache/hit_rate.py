"""The hit rate that bookkeeping and fragmentation cost.

One seeded Zipf trace is replayed through the cache and through a simulated LRU of the same `size`.
Response sizes are log-uniform from 1 KiB to 1 MiB. The simulation is ideal: it counts only response
bytes and never fragments. Both start empty and store every miss.
"""

from collections import OrderedDict
from collections.abc import Iterator

import numpy as np

import servecore as sc
from bench.harness.table import KIB, MIB, Row, byte_size
from bench.harness.timing import require
from bench.harness.workloads import numbered_request
from zipf import zipf_stream

DISTINCT = 10_000
REQUESTS = 100_000
CACHE_SIZES = (16 * MIB, 64 * MIB, 256 * MIB)
MAX_POINTS_LOST = 2

Trace = list[tuple[int, int]]  # Each request's number, and the bytes in its response.


def measure() -> Iterator[Row]:
    exponents = np.random.default_rng(0).uniform(np.log(KIB), np.log(MIB), DISTINCT)
    trace = zipf_stream(list(enumerate(map(int, np.exp(exponents)))), REQUESTS, seed=0)
    for size in CACHE_SIZES:
        ours, ideal = our_hit_rate(trace, size), ideal_hit_rate(trace, size)
        points = (ours - ideal) * 100
        yield Row(
            f"Zipf hit rate, {byte_size(size)} cache",
            f"{ours:.1%}",
            f"{ideal:.1%} (ideal LRU)",
            f"{points:+.2f} points",
            f">= -{MAX_POINTS_LOST} points",
            points >= -MAX_POINTS_LOST,
        )


def our_hit_rate(trace: Trace, size: int) -> float:
    cache = sc.Cache(size)
    noise = np.random.default_rng(0).integers(256, size=MIB + DISTINCT, dtype=np.uint8)
    hits = 0
    for number, length in trace:
        key = cache.key(numbered_request(number), model="m", version=1)
        output = noise[number : number + length]
        answer = cache.get(key)
        if answer is None:
            cache.put(key, {"output": output})
        else:
            require(np.array_equal(answer["output"], output), "a hit is the response stored")
            hits += 1
    return hits / len(trace)


def ideal_hit_rate(trace: Trace, size: int) -> float:
    held: OrderedDict[int, int] = OrderedDict()
    hits = used = 0
    for number, length in trace:
        if number in held:
            held.move_to_end(number)
            hits += 1
            continue
        held[number] = length
        used += length
        while used > size:
            used -= held.popitem(last=False)[1]
    return hits / len(trace)

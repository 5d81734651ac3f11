"""How much of `size` holds responses, and whether `size` bounds the resident memory.

A fresh process reads its resident set size and makes a cache. It puts responses that add up to ten
times `size`, under distinct 16-byte requests, and reads its resident set size again. The share that
is "filled" counts only the array bytes of the entries left at the end.
"""

import multiprocessing
import re
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import servecore as sc
from bench.harness.table import KIB, MIB, Row, byte_size
from bench.harness.timing import require
from bench.harness.workloads import blank_response, put_numbered

SIZE = 32 * MIB  # Ten times this in 16-byte responses is already 21 million puts.
TURNOVERS = 10
MAX_GROWTH = 1.05


@dataclass(frozen=True)
class Footprint:
    response_bytes: int
    rss_growth: int


def measure() -> Iterator[Row]:
    pages, tiny = in_fresh_process(4 * KIB), in_fresh_process(16)
    learned = in_fresh_process(4 * KIB, "learned")
    for label, footprint, least in ("", pages, 0.9), (", learned", learned, 0.88):
        filled = footprint.response_bytes
        met = filled >= SIZE * least
        yield share_of_size(f"filled by 4 KiB responses{label}", filled, f">= {least:.0%}", met)
    for label, growth in ("4 KiB", pages.rss_growth), ("16 B", tiny.rss_growth):
        met = growth <= SIZE * MAX_GROWTH
        yield share_of_size(f"RSS growth, {label} responses", growth, f"<= {MAX_GROWTH:.0%}", met)


def share_of_size(label: str, count: int, target: str, met: bool) -> Row:
    size = f"{byte_size(SIZE)} (size)"
    return Row(label, byte_size(count), size, f"{count / SIZE:.1%}", target, met)


def in_fresh_process(response_size: int, policy: str = "lru") -> Footprint:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(churn, response_size, policy).result()


def churn(response_size: int, policy: str) -> Footprint:
    response, count = blank_response(response_size), TURNOVERS * SIZE // response_size
    before = resident_bytes()
    cache = sc.Cache(SIZE, policy=policy)
    put_numbered(cache, range(count), response)
    growth = resident_bytes() - before
    require(cache.stats().inserts == count, "every response passes through the cache")
    return Footprint(len(cache) * response_size, growth)


def resident_bytes() -> int:
    # smaps_rollup is an exact count of pages. `statm` and `status` give only an estimate.
    (kib,) = re.findall(r"^Rss:\s+(\d+) kB", Path("/proc/self/smaps_rollup").read_text(), re.M)
    return int(kib) * KIB

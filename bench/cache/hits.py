"""The latency of a hit, including making its key.

Two requests alternate, so the data is equally warm for every contender. servecore is compared with
cachebox, lru-dict and moka-py, and the table names the fastest of those. Large hits are also
compared with the floor for any copying cache: one XXH3 pass and one `ndarray.copy`. `memoize` is
compared with the same peers, although their code is inline and makes no function call.
"""

from collections.abc import Iterator

from bench.cache import contenders
from bench.cache.contenders import OURS
from bench.harness.table import KIB, MIB, Row, overhead, speed_up
from bench.harness.timing import compare, fastest
from bench.harness.workloads import (
    IMAGE_BYTES,
    IMAGE_LABEL,
    LOGITS_BYTES,
    Workload,
    random_workload,
)


def measure() -> Iterator[Row]:
    small = random_workload(KIB, KIB)
    yield from small_copying_hit(small)
    yield small_borrowing_hit(small)
    yield from large_hit("64 KiB", random_workload(64 * KIB, 64 * KIB), over_floor=1.15)
    yield from large_hit(IMAGE_LABEL, random_workload(IMAGE_BYTES, LOGITS_BYTES))
    yield from large_hit("4 MiB", random_workload(4 * MIB, 4 * MIB))


def small_copying_hit(workload: Workload) -> Iterator[Row]:
    peers = contenders.peers(workload)
    ours = {OURS: contenders.ours(workload), "memoize": contenders.memoized(workload)}
    medians = compare(ours | peers, workload.requests)
    yield speed_up("hit, 1 KiB", medians[OURS], fastest(medians, peers), at_least=3)
    yield speed_up("hit, 1 KiB, memoize", medians["memoize"], fastest(medians, peers), at_least=2.6)


def small_borrowing_hit(workload: Workload) -> Row:
    peers = contenders.peers(workload, copying=False)
    medians = compare({OURS: contenders.ours(workload, copying=False)} | peers, workload.requests)
    return speed_up("hit, 1 KiB, copy=False", medians[OURS], fastest(medians, peers), at_least=1.4)


def large_hit(label: str, workload: Workload, over_floor: float = 1.03) -> Iterator[Row]:
    peers, floors = contenders.peers(workload), contenders.floors(workload)
    medians = compare({OURS: contenders.ours(workload)} | peers | floors, workload.requests)
    yield speed_up(f"hit, {label}", medians[OURS], fastest(medians, peers), at_least=1)
    yield overhead(f"hit, {label}", medians[OURS], fastest(medians, floors), at_most=over_floor)

"""What does a hit cost, making its key included?

Two requests take turns, so the data is as warm for every contender. Ours races cachebox, lru-dict
and moka-py, and the fastest of them is named. Large hits also race the least that a copying cache
can do: one XXH3 pass and one `ndarray.copy`. `memoize` is set against the same inline peers, which
pay for no function call.
"""

from collections.abc import Iterator

from bench import contenders
from bench.contenders import OURS
from bench.harness import fastest, race
from bench.table import KIB, MIB, Row, overhead, speed_up
from bench.workloads import IMAGE_BYTES, IMAGE_LABEL, LOGITS_BYTES, Workload, random_workload


def measure() -> Iterator[Row]:
    small = random_workload(KIB, KIB)
    yield from small_copying_hit(small)
    yield small_borrowing_hit(small)
    yield from large_hit("64 KiB", random_workload(64 * KIB, 64 * KIB))
    yield from large_hit(IMAGE_LABEL, random_workload(IMAGE_BYTES, LOGITS_BYTES))
    yield from large_hit("4 MiB", random_workload(4 * MIB, 4 * MIB))


def small_copying_hit(workload: Workload) -> Iterator[Row]:
    peers = contenders.peers(workload)
    ours = {OURS: contenders.ours(workload), "memoize": contenders.memoized(workload)}
    medians = race(ours | peers, workload.requests)
    yield speed_up("hit, 1 KiB", medians[OURS], fastest(medians, peers), at_least=2.5)
    yield speed_up("hit, 1 KiB, memoize", medians["memoize"], fastest(medians, peers))


def small_borrowing_hit(workload: Workload) -> Row:
    peers = contenders.peers(workload, copying=False)
    medians = race({OURS: contenders.ours(workload, copying=False)} | peers, workload.requests)
    return speed_up("hit, 1 KiB, copy=False", medians[OURS], fastest(medians, peers), at_least=1.4)


def large_hit(label: str, workload: Workload) -> Iterator[Row]:
    peers, floors = contenders.peers(workload), contenders.floors(workload)
    medians = race({OURS: contenders.ours(workload)} | peers | floors, workload.requests)
    yield speed_up(f"hit, {label}", medians[OURS], fastest(medians, peers), at_least=1)
    yield overhead(f"hit, {label}", medians[OURS], fastest(medians, floors), at_most=1.15)

"""The learned policy's hit rate on real traces, against servecore's own LRU at the same `size`.

`size` is 1% and 10% of the bytes of a trace's distinct responses, and servecore's bookkeeping comes
out of it. theine and moka-py are given as many entries as servecore's LRU holds, so theirs is free.
Where a trace has sizes, they are left out, since they bound the number of entries. libCacheSim's
policies, with their defaults, get as many entries too, or else the whole of `size` for responses.

For mixed costs, every tenth key is stated to cost 100 times as much. For noisy costs, each miss is
stated to cost a random amount, and one in 200 is an outlier, 100 times as slow.
"""

import random
import statistics
from collections.abc import Callable, Iterator
from typing import Any

import libcachesim
import moka_py
import theine

import servecore as sc
from bench.cache.traces import RESPONSE_BYTES, Trace, load_traces, misses_in
from bench.harness.table import MIB, Row

SHARES = (0.01, 0.1)
SIMULATED = ("S3FIFO", "Sieve", "WTinyLFU", "ARC", "LIRS", "LHD", "GDSF")


def measure() -> Iterator[Row]:
    yield scan()
    gains, noisy_gains, cost_ratios = [], [], []
    for trace in load_traces():
        for share in SHARES:
            size = trace.share_of_bytes(share)
            by_lru = misses_in(lru := sc.Cache(size), trace)
            lru_rate, ours = hit_rate(trace, by_lru), hit_rate(trace, learned(trace, size))
            gains.append(100 * (ours - lru_rate))
            noisy_gains.append(100 * (hit_rate(trace, learned(trace, size, noisy())) - ours))
            spent = sum(map(mixed_cost, learned(trace, size, mixed_cost)))
            cost_ratios.append(sum(map(mixed_cost, by_lru)) / spent)
            peers = {"LRU": lru_rate} | ({} if trace.has_sizes else peer_rates(trace, len(lru)))
            peers |= simulated_rates(trace, lru)
            shown = ", ".join(f"{rate:.1%} ({name})" for name, rate in peers.items())
            label = f"hit rate, {trace.name}, {share:.0%}"
            yield Row(label, f"{ours:.1%}", shown, points(gains[-1]), ">= 0", gains[-1] >= 0)
    if gains:
        gain, ratio = statistics.mean(gains), statistics.mean(cost_ratios)
        yield Row("hit rate, mean", "-", "LRU", points(gain), ">= 4.3", gain >= 4.3)
        yield Row(
            "mixed costs, mean", "-", "LRU", f"{ratio:.2f}x less compute", ">= 1.4x", ratio >= 1.4
        )
        for label, pick in ("mean", statistics.mean), ("worst", min):
            yield Row(f"noisy costs, {label}", "-", "equal costs", points(pick(noisy_gains)))


def points(gain: float) -> str:
    return f"{gain:+.2f} points"


def hit_rate(trace: Trace, missed: list[int]) -> float:
    return 1 - len(missed) / len(trace.ids)


def learned(trace: Trace, size: int, cost: Callable[[int], float] | None = None) -> list[int]:
    return misses_in(sc.Cache(size, policy="learned"), trace, cost)


def mixed_cost(number: int) -> float:
    return 0.1 if number % 10 == 0 else 0.001


def noisy() -> Callable[[int], float]:
    rng = random.Random(0)
    return lambda _: 0.001 * rng.lognormvariate(0, 0.5) * (100 if rng.random() < 0.005 else 1)


def peer_rates(trace: Trace, entries: int) -> dict[str, float]:
    def rate(holds: Callable[[int], bool], table: Any) -> float:
        missed = []
        for number in trace.ids:
            if not holds(number):
                table.set(number, True)
                missed.append(number)
        return hit_rate(trace, missed)

    moka: Any = moka_py.Moka(entries, policy="tiny_lfu")
    tiny: Any = theine.Cache(entries)
    rates = {
        "theine": rate(lambda number: tiny.get(number)[1], tiny),
        "moka-py": rate(lambda number: moka.get(number) is not None, moka),
    }
    tiny.close()
    return rates


def simulated_rates(trace: Trace, lru: sc.Cache) -> dict[str, float]:
    sizes = trace.sizes if trace.has_sizes else dict.fromkeys(trace.sizes, 1)
    room = lru.stats().capacity if trace.has_sizes else len(lru)
    rates = {}
    for name in SIMULATED:
        simulated, request, hits = getattr(libcachesim, name)(room), libcachesim.Request(), 0
        for number in trace.ids:
            request.obj_id, request.obj_size = number + 1, sizes[number]
            hits += simulated.get(request)
        rates[name] = hits / len(trace.ids)
    return rates


def scan() -> Row:
    """A hot set fills half the cache. Twice the cache's size of new keys then come, once each."""
    size, rng = 16 * MIB, random.Random(0)
    entries = size // RESPONSE_BYTES
    hot = list(range(entries * 4 // 10))
    ids = rng.choices(hot, k=10 * len(hot)) + list(range(entries, 3 * entries))
    trace = Trace("scan", ids, dict.fromkeys(ids, RESPONSE_BYTES), has_sizes=False)
    kept = {}
    for policy in ("lru", "learned"):
        misses_in(cache := sc.Cache(size, policy=policy), trace)
        kept[policy] = statistics.mean(cache.get(cache.key(n, model="m")) is not None for n in hot)
    ours, lru = f"{kept['learned']:.1%}", f"{kept['lru']:.1%} (LRU)"
    return Row("hot set left after a scan", ours, lru, "-", ">= 95%", kept["learned"] >= 0.95)

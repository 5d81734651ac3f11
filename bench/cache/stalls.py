"""A reader's slowest hit while other processes make heavy use of its shared cache.

The reader repeats one hit and times each. In the control, the same work is done on another cache,
so the reader has the same competition for the cores and for memory, and shares no data with it. A
figure is the median over the rounds of each round's slowest hit. A miss stops the benchmark.

It needs 2 GiB of /dev/shm.
"""

import contextlib
import itertools
import multiprocessing
import time
import uuid
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import servecore as sc
from bench.harness.processes import ProcessGroup, Program
from bench.harness.table import MIB, Row, Timing, overhead
from bench.harness.timing import Round, interleave, require

CACHE_SIZE = "1GiB"
ROUNDS = 5
FORK = multiprocessing.get_context("fork")

Work = Callable[[sc.Cache], Callable[[], object]]  # prepares a cache, and returns the heavy part


def measure() -> Iterator[Row]:
    yield slowest_hit("a 256 MiB put among tiny entries", huge_put)
    yield slowest_hit("invalidating 3,000,000 entries", huge_invalidation)
    yield slowest_hit("50 kills of readers and writers", kills)
    yield slowest_hit("64 other workers", many_workers)


def huge_put(cache: sc.Cache) -> Callable[[], object]:
    cache.invalidate("m")
    evictions = cache.stats().evictions
    for start in itertools.count(step=100_000):
        fill(cache, range(start, start + 100_000))
        if cache.stats().evictions > evictions:
            break
    response = np.ones(256 * MIB, np.uint8)
    return lambda: require(cache.put(cache.key("huge", model="m"), response), "the put succeeds")


def huge_invalidation(cache: sc.Cache) -> Callable[[], object]:
    fill(cache, range(3_000_000))
    return lambda: cache.invalidate("m")


def kills(cache: sc.Cache) -> Callable[[], object]:
    def kill_in_turn() -> None:
        for _ in range(50):
            run_workers(cache, count=1, seconds=0.02, writing=True)

    return kill_in_turn


def many_workers(cache: sc.Cache) -> Callable[[], object]:
    fill(cache, range(100))
    return lambda: run_workers(cache, count=64, seconds=1, writing=False)


def fill(cache: sc.Cache, requests: range) -> None:
    for request in requests:
        cache.put(cache.key(request, model="m"), request)


def run_workers(cache: sc.Cache, *, count: int, seconds: float, writing: bool) -> None:
    def work() -> None:
        for key in itertools.cycle([cache.key(request, model="m") for request in range(100)]):
            if writing:
                cache.delete(key)
                cache.put(key, 1)
            require(cache.get(key) is not None, "a key that is held hits")

    workers = [FORK.Process(target=work) for _ in range(count)]
    for worker in workers:
        worker.start()
    time.sleep(seconds)
    require(all(worker.is_alive() for worker in workers), "every worker's lookups hit")
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()


def slowest_hit(label: str, work: Work) -> Row:
    names = [f"bench-{uuid.uuid4().hex}" for _ in ("ours", "control")]
    reading = multiprocessing.get_context("spawn").RawValue("b")
    with contextlib.ExitStack() as stack:
        for name in names:
            stack.callback(sc.Cache.unlink, name)
        ours, other = (stack.enter_context(sc.Cache(CACHE_SIZE, shared=name)) for name in names)
        reader = stack.enter_context(ProcessGroup()).start(time_hits, names[0], reading)
        reader.receive()

        def round_on(cache: sc.Cache) -> Round:
            def run() -> float:
                heavy_part = work(cache)
                reader.ask("store the entry")
                reading.value = True
                reader.send("start")
                heavy_part()
                reading.value = False
                slowest, misses = reader.receive()
                require(misses == 0, "a key that is held hits")
                return float(slowest)

            return run

        medians = interleave({"ours": round_on(ours), "control": round_on(other)}, ROUNDS)
    control = Timing("the same on another cache", medians["control"])
    return overhead(f"slowest hit, {label}", medians["ours"], control)


def time_hits(name: str, reading: Any) -> Program:
    cache = sc.Cache(CACHE_SIZE, shared=name)
    key, reply = cache.key("hot", model="other"), None
    while True:
        yield reply
        cache.put(key, 1)
        yield
        slowest, misses = 0.0, 0
        while reading.value:
            start = time.perf_counter()
            misses += cache.get(key) is None
            slowest = max(slowest, time.perf_counter() - start)
        reply = slowest, misses

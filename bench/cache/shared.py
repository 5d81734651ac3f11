"""The cost of sharing a cache between processes, and whether two processes get twice the hits.

A small hit in a shared cache is compared with one in a private cache, and with diskcache. diskcache
builds its key as the other peers do, and keeps its files in /dev/shm so that it waits for no disk.

Then two processes each repeat a hit on a different request. A round's time is the wall time until
both finish, divided by their total hits. The control gives each process a private cache, and shows
what a second core can gain on this machine.
"""

import tempfile
import time
import uuid
from collections.abc import Iterator

import diskcache  # type: ignore[import-untyped]
import xxhash

import servecore as sc
from bench.cache import contenders
from bench.harness.processes import Process, ProcessGroup, Program
from bench.harness.table import KIB, Row, Timing, byte_size, overhead, scaling, speed_up
from bench.harness.timing import Round, Snippet, compare, interleave
from bench.harness.workloads import Workload, random_workload

CACHE_SIZE = "16MiB"  # Fits the /dev/shm of a default container.
# By size, the hits of each process in a round: enough to hide the time that it takes to wake up.
HITS = {KIB: 100_000, 64 * KIB: 10_000}
ROUNDS = 15


def measure() -> Iterator[Row]:
    name = f"bench-{uuid.uuid4().hex}"
    try:
        yield from small_hit(name)
        for size in HITS:
            sc.Cache.unlink(name)
            yield two_processes(name, size)
    finally:
        sc.Cache.unlink(name)


def small_hit(name: str) -> Iterator[Row]:
    workload = random_workload(KIB, KIB)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder, diskcache.Cache(folder) as table:
        snippets = {
            "shared": ours(workload, name),
            "private": ours(workload, None),
            "diskcache": on_disk(workload, table),
        }
        medians = compare(snippets, workload.requests)
    label, shared = "hit, 1 KiB, shared", medians["shared"]
    yield overhead(label, shared, Timing("private", medians["private"]), at_most=1.3)
    yield speed_up(label, shared, Timing("diskcache", medians["diskcache"]), at_least=15)


def ours(workload: Workload, name: str | None) -> Snippet:
    cache = sc.Cache(CACHE_SIZE, shared=name)
    for request, response in workload.pairs():
        cache.put(cache.key(request, model="m", version=1), response)
    code = 'answer = cache.get(cache.key(request, model="m", version=1))'
    return contenders.checked(contenders.OURS, Snippet(code, {"cache": cache}), workload)


def on_disk(workload: Workload, table: diskcache.Cache) -> Snippet:
    """The key is a string, so diskcache does not pickle it. Unpickling copies the response."""
    key_code = contenders.PEER_KEY.format(input_as_array="request[name]").replace(
        "array.dtype", "array.dtype.str"
    )
    names = {"digest": xxhash.xxh3_128_hexdigest, "table": table}
    make_key = Snippet(key_code + "answer = str(key)", names).answer
    for request, response in workload.pairs():
        table[make_key(request)] = response
    snippet = Snippet(key_code + "answer = table[str(key)]", names)
    return contenders.checked("diskcache", snippet, workload)


def two_processes(name: str, size: int) -> Row:
    with ProcessGroup() as group:
        rounds = {}
        for shared in (name, None):
            pair = [group.start(repeat_hits, shared, size, index) for index in range(2)]
            for process in pair:
                process.receive()
            for count in (1, 2):
                rounds[shared, count] = round_of(pair[:count], HITS[size])
        medians = interleave(rounds, ROUNDS)
    ours, control = ([medians[shared, count] for count in (1, 2)] for shared in (name, None))
    return scaling(f"hit, {byte_size(size)}, shared, two processes", ours, control)


def repeat_hits(name: str | None, size: int, index: int) -> Program:
    """For each number that it is sent, makes that many hits."""
    workload = random_workload(size, size)
    timer = ours(workload, name).timer([workload.requests[index]])
    while True:
        count = yield
        timer.timeit(count)


def round_of(processes: list[Process], hits: int) -> Round:
    def run() -> float:
        start = time.perf_counter()
        for process in processes:
            process.send(hits)
        for process in processes:
            process.receive()
        return (time.perf_counter() - start) / (hits * len(processes))

    return run

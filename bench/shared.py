"""What does sharing a cache between processes cost, and do two of them get twice the hits?

A small hit races a private cache, and diskcache with the other peers' key. Its files are in
/dev/shm too, so that no disk counts against it. Then each of two processes repeats a hit on a
request of its own. A round is the wall time until the last finishes, over the hits of both. Two
processes with a private cache each show whether two cores were really free.
"""

import contextlib
import multiprocessing
import tempfile
import time
import uuid
from collections.abc import Iterator
from multiprocessing.connection import Connection

import diskcache  # type: ignore[import-untyped]
import xxhash

import servecore as sc
from bench import contenders
from bench.harness import Round, Snippet, interleave, race
from bench.table import KIB, Row, Timing, overhead, speed_up
from bench.workloads import Workload, random_workload

CACHE_SIZE = "16MiB"  # Fits the /dev/shm of a default container.
HITS = 10_000  # A round's, for each process: enough to hide the waking of one.
ROUNDS = 15


def measure() -> Iterator[Row]:
    name = f"bench-{uuid.uuid4().hex}"
    try:
        yield from small_hit(name)
        sc.Cache.unlink(name)
        yield from two_processes(name)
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
        medians = race(snippets, workload.requests)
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
    """The key is made a string, which spares diskcache pickling it. Unpickling is the copy."""
    key_code = contenders.PEER_KEY.format(input_as_array="request[name]").replace(
        "array.dtype", "array.dtype.str"
    )
    names = {"digest": xxhash.xxh3_128_hexdigest, "table": table}
    make_key = Snippet(key_code + "answer = str(key)", names).answer
    for request, response in workload.pairs():
        table[make_key(request)] = response
    snippet = Snippet(key_code + "answer = table[str(key)]", names)
    return contenders.checked("diskcache", snippet, workload)


def two_processes(name: str) -> Iterator[Row]:
    with contextlib.ExitStack() as stack:
        rounds = {}
        for shared in (name, None):
            pair = [stack.enter_context(worker(shared, index)) for index in range(2)]
            rounds[shared, 1], rounds[shared, 2] = round_of(pair[:1]), round_of(pair)
        medians = interleave(rounds, ROUNDS)
    alone, control = (Timing("one process", medians[shared, 1]) for shared in (name, None))
    yield speed_up("hit, 64 KiB, shared, two processes", medians[name, 2], alone, at_least=1.7)
    yield speed_up("control: private, two processes", medians[None, 2], control)


@contextlib.contextmanager
def worker(name: str | None, index: int) -> Iterator[Connection]:
    """Yields the pipe to a process that is ready. Spawned, since other questions start threads."""
    pipe, far_end = multiprocessing.Pipe()
    process = multiprocessing.get_context("spawn").Process(
        target=serve, args=(far_end, name, index)
    )
    process.start()
    far_end.close()
    try:
        pipe.recv()
        yield pipe
    finally:
        process.kill()
        process.join()
        pipe.close()


def serve(pipe: Connection, name: str | None, index: int) -> None:
    workload = random_workload(64 * KIB, 64 * KIB)
    timer = ours(workload, name).timer([workload.requests[index]])
    while True:
        pipe.send(None)
        timer.timeit(pipe.recv())


def round_of(pipes: list[Connection]) -> Round:
    def run() -> float:
        start = time.perf_counter()
        for pipe in pipes:
            pipe.send(HITS)
        for pipe in pipes:
            pipe.recv()
        return (time.perf_counter() - start) / (HITS * len(pipes))

    return run

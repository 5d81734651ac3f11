"""The cost of a remote hit beyond its round trip, and how much faster a shared-memory hit is.

A remote hit is a local miss that the Redis server answers. Its key is already made. Its time
includes asking for the TTL, checking the MAC, decoding the entry and storing it locally. The floor
is a bare redis-py GET of the same bytes from the same server, on loopback. A whole hit in a shared
cache is compared with that GET too.
"""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import timeit
import uuid
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import redis

import servecore as sc
from bench.cache import shared
from bench.harness.processes import HOST
from bench.harness.table import KIB, Row, Timing, overhead, speed_up
from bench.harness.timing import Round, Snippet, interleave, require
from bench.harness.workloads import random_workload

KEYS = 8  # A round fetches each key once.
BARE = "redis-py GET"


def measure() -> Iterator[Row]:
    program = os.environ.get("SERVECORE_REDIS_SERVER", "redis-server")
    if not shutil.which(program):
        print(f"skipped, since {program} is not installed", file=sys.stderr)
        return
    with server(program) as port:
        for size in (KIB, 64 * KIB):
            yield from hits(port, size)


def hits(port: int, size: int) -> Iterator[Row]:
    workload = random_workload(KIB, size, count=KEYS)
    prefix = f"bench-{uuid.uuid4().hex}"
    remote = sc.Redis(f"redis://{HOST}:{port}", prefix=prefix)
    with (
        sc.Cache("16MiB", remote=remote, secret=os.urandom(16)) as cache,
        redis.Redis(HOST, port) as client,
    ):
        keys = [cache.key(request, model="m", version=1) for request in workload.requests]
        for key, response in zip(keys, workload.responses, strict=True):
            cache.put(key, response)
        require(cache.flush() and cache.evict(KEYS) == KEYS, "only the server has the entries")
        for key, response in zip(keys, workload.responses, strict=True):
            found = cache.get(key)
            require(found and np.array_equal(found["output"], response["output"]), "a hit is right")
        names = [name for name in client.scan_iter(f"{prefix}:*") if client.type(name) == b"string"]
        require(len(names) == KEYS, "the server has a value for each key")

        ours = Snippet("answer = cache.get(request)", {"cache": cache}).timer(keys)
        bare = Snippet("answer = client.get(request)", {"client": client}).timer(names)
        rounds = {"remote": round_of(ours, cache), BARE: round_of(bare, cache)}
        if size == KIB:
            try:
                rounds["shared"] = shared.ours(workload, prefix).round(workload.requests)
            finally:
                sc.Cache.unlink(prefix)
        medians = interleave(rounds)
        counts, stats = cache.remote_stats(), cache.stats()
        require(counts and counts.hits == stats.lookups, "the server answered every lookup")

    floor = Timing(BARE, medians[BARE])
    yield overhead(f"hit, {size // KIB} KiB, remote", medians["remote"], floor, at_most=1.3)
    if "shared" in medians:
        yield speed_up("hit, 1 KiB, shared", medians["shared"], floor, at_least=100)


def round_of(timer: timeit.Timer, cache: sc.Cache) -> Round:
    def once() -> float:
        cache.evict(KEYS)
        return timer.timeit(1) / KEYS

    def run() -> float:
        once()  # Warms the CPU caches after the previous contender.
        return once()

    return run


@contextlib.contextmanager
def server(program: str) -> Iterator[int]:
    """Starts a Redis server, and yields its port."""
    with tempfile.TemporaryDirectory() as folder, socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, 0))
        port = holder.getsockname()[1]
        (log := Path(folder, "log")).touch()
        options = ["--bind", HOST, "--port", str(port), "--save", "", "--logfile", str(log)]
        with subprocess.Popen([program, *options], cwd=folder) as process:
            try:
                while "ready to accept connections" not in log.read_text().lower():
                    require(process.poll() is None, f"{program} starts")
                    time.sleep(0.01)
                yield port
            finally:
                process.kill()

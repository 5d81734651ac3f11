"""Whether two threads get twice the hits from one cache.

Each thread repeats a copying hit on a different image-sized request. A round's time is the wall
time until the last thread finishes, divided by the total hits. The peers are measured the same way.
The control is SHA-256, which releases the GIL and shares nothing between threads. It shows whether
two cores were really free.
"""

import hashlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from bench.cache import contenders
from bench.cache.contenders import OURS
from bench.harness.table import Row, Timing, speed_up
from bench.harness.timing import Round, Snippet, concurrent_round, fastest, interleave, passes_in
from bench.harness.workloads import IMAGE_BYTES, LOGITS_BYTES, Tensors, random_workload

THREAD_SECONDS = 0.05  # Long enough to hide the time that a thread takes to wake up.
ROUNDS = 15
SHA256 = Snippet('answer = sha256(request["input"])', {"sha256": hashlib.sha256})


def measure() -> Iterator[Row]:
    workload = random_workload(IMAGE_BYTES, LOGITS_BYTES, count=2)
    ours, peers = contenders.ours(workload), contenders.peers(workload)
    in_pairs = {OURS: ours, "SHA-256": SHA256} | peers
    alone = {"ours, one thread": ours, "one thread": SHA256}
    with ThreadPoolExecutor(2) as pool:
        rounds = {
            name: threaded_round(pool, snippet, workload.requests[: 1 if name in alone else 2])
            for name, snippet in (in_pairs | alone).items()
        }
        medians = interleave(rounds, ROUNDS)
    ours_alone, sha256_alone = (Timing(name, medians[name]) for name in alone)
    label = "hit, 602 kB in, two threads"
    yield speed_up(label, medians[OURS], ours_alone, at_least=1.7)
    yield speed_up(label, medians[OURS], fastest(medians, peers))
    yield speed_up("control: SHA-256, two threads", medians["SHA-256"], sha256_alone)


def threaded_round(pool: ThreadPoolExecutor, snippet: Snippet, requests: list[Tensors]) -> Round:
    """Returns a round with one thread for each request."""
    timers = [snippet.timer([request]) for request in requests]
    repeats = passes_in(THREAD_SECONDS, timers[0])
    return concurrent_round([(pool, timer) for timer in timers], repeats)

"""Whether two threads get twice the small hits from one cache, on a Python without the GIL.

Each thread repeats a 1 KiB copying hit on its own request. A round's time is the wall time until
the last thread finishes, divided by the total hits. The control gives each thread a private cache,
and shows what a second core can gain in this interpreter.

`make bench-free-threaded` runs this. With a GIL it measures nothing.
"""

import contextlib
import sys
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import servecore as sc
from bench.harness.table import KIB, Row, scaling
from bench.harness.timing import Snippet, concurrent_round, interleave, require
from bench.harness.workloads import Tensors, random_workload

HITS = 100_000  # For each thread in a round: enough to hide the time that it takes to wake up.
ROUNDS = 31


def measure() -> Iterator[Row]:
    if getattr(sys, "_is_gil_enabled", lambda: True)():
        print("skipped: this Python has a GIL. Run `make bench-free-threaded`.", file=sys.stderr)
        return
    yield two_threads("hit, 1 KiB, two threads, no GIL", by_key)
    yield two_threads("memoized hit, 1 KiB, two threads, no GIL", memoized)


def by_key() -> Snippet:
    code = """
key = cache.key(request, model="m", version=1)
if (answer := cache.get(key)) is None:
    cache.put(key, answer := predict(request))
"""
    return Snippet(code, {"cache": sc.Cache("16MiB"), "predict": predict})


def memoized() -> Snippet:
    return Snippet("answer = predict(request)", {"predict": sc.Cache("16MiB").memoize(predict)})


def predict(request: Tensors) -> Tensors:
    return {"output": -request["input"]}


def two_threads(label: str, new_snippet: Callable[[], Snippet]) -> Row:
    with contextlib.ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in range(2)]
        shared, rounds = new_snippet(), {}
        for name, make in {"ours": lambda: shared, "control": new_snippet}.items():
            work = {
                thread: thread.submit(prepare, make, index).result()
                for index, thread in enumerate(threads)
            }
            for count in (1, 2):
                rounds[name, count] = concurrent_round(list(work.items())[:count], HITS)
        medians = interleave(rounds, ROUNDS)
    ours, control = ([medians[name, count] for count in (1, 2)] for name in ("ours", "control"))
    return scaling(label, ours, control)


def prepare(make: Callable[[], Snippet], index: int) -> timeit.Timer:
    """Runs in the thread to be timed, since an object is quickest in the one that made it."""
    snippet, request = make(), random_workload(KIB, KIB).requests[index]
    for _ in ("miss", "hit"):
        answer = snippet.answer(request)["output"]
        require(np.array_equal(answer, -request["input"]), "servecore answers correctly")
    return snippet.timer([request])

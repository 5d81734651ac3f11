"""Whether hits and inserts slow down when the cache holds a thousand times as many entries.

Two caches are sized by trial to be full at 1,000 and at 1,000,000 entries. Requests and responses
are 16 bytes, so that bookkeeping dominates. Hits cycle through 1,000 of the stored keys, picked at
random. A stored key cannot be inserted again, so each round of inserts uses 1,000 new keys, and
each insert evicts. Both operations include making the key.
"""

import random
from collections.abc import Iterator

import servecore as sc
from bench.harness.table import Row, Timing, overhead
from bench.harness.timing import Round, Snippet, interleave, require
from bench.harness.workloads import blank_response, fill, numbered_request

FEW, MANY = 1_000, 1_000_000
WORKING_SET = 1_000
RESPONSE = blank_response(16)
KEY = 'cache.key(request, model="m", version=1)'


def measure() -> Iterator[Row]:
    caches = {f"{count:,} held": full_cache(count) for count in (FEW, MANY)}
    hits = interleave({name: hit_round(*full) for name, full in caches.items()})
    inserts = interleave({name: insert_round(*full) for name, full in caches.items()})
    few, many = caches
    for operation, medians in ("hit", hits), ("evicting insert", inserts):
        baseline = Timing(f"ours, {few}", medians[few])
        yield overhead(f"{operation}, {many}", medians[many], baseline, at_most=1.5)


def full_cache(count: int) -> tuple[sc.Cache, range]:
    """Returns a cache that is full at `count` entries or up to 2% more, and the numbers held."""
    size = count * 256
    for _ in range(20):
        cache = sc.Cache(size)
        held = fill(cache, RESPONSE)
        if count <= len(held) <= count * 1.02:
            break
        size = round(size * count * 1.01 / len(held))
    require(count <= len(held) <= count * 1.02, f"some size is full at about {count:,} entries")
    return cache, held


def hit_round(cache: sc.Cache, held: range) -> Round:
    requests = [numbered_request(n) for n in random.Random(0).sample(held, WORKING_SET)]
    snippet = Snippet(f"answer = cache.get({KEY})", {"cache": cache})
    require(all(snippet.answer(r) is not None for r in requests), "the working set is held")
    return snippet.round(requests)


def insert_round(cache: sc.Cache, held: range) -> Round:
    requests = [numbered_request(held.stop + n) for n in range(WORKING_SET)]
    names = {"cache": cache, "response": RESPONSE}
    timer = Snippet(f"answer = cache.put({KEY}, response)", names).timer(requests)

    def run() -> float:
        before = cache.stats()
        seconds = timer.timeit(1)
        after = cache.stats()
        require(after.inserts - before.inserts == WORKING_SET, "every put inserts")
        require(after.evictions - before.evictions >= WORKING_SET * 0.99, "inserts evict")
        for request in requests:
            request["input"][0] += WORKING_SET
        return seconds / WORKING_SET

    return run

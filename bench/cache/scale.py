"""Whether hits and inserts slow down when the cache holds a thousand times as many entries.

Two caches are sized by trial to be full at 1,000 and at 1,000,000 entries. Requests and responses
are 16 bytes, so that bookkeeping dominates. Hits cycle through up to 1,000 of the stored keys,
picked at random. A stored key cannot be inserted again, so each round of inserts uses 1,000 new
keys, and each insert evicts. Both operations include making the key.

The learned policy is timed in the same way, in caches of the same sizes, and compared with LRU.
"""

import random
from collections.abc import Iterator
from itertools import islice

import servecore as sc
from bench.harness.table import Row, Timing, overhead
from bench.harness.timing import Round, Snippet, interleave, require
from bench.harness.workloads import blank_response, fill, numbered_request

FEW, MANY = 1_000, 1_000_000
WORKING_SET = 1_000
RESPONSE = blank_response(16)
KEY = 'cache.key(request, model="m", version=1)'


def measure() -> Iterator[Row]:
    caches = {}
    for count in (FEW, MANY):
        caches[count, "lru"] = cache, _ = full_cache(count)
        learned = sc.Cache(cache.stats().capacity, policy="learned")
        caches[count, "learned"] = learned, fill(learned, RESPONSE)
    hits = interleave({name: hit_round(*full) for name, full in caches.items()})
    inserts = interleave({name: insert_round(*full) for name, full in caches.items()})
    for operation, medians, over_lru in ("hit", hits, 1.1), ("evicting insert", inserts, 5):
        few = Timing(f"ours, {FEW:,} held", medians[FEW, "lru"])
        yield overhead(f"{operation}, {MANY:,} held", medians[MANY, "lru"], few, at_most=1.5)
        for count in (FEW, MANY):
            label, lru = (
                f"{operation}, {count:,} held, learned",
                Timing("LRU", medians[count, "lru"]),
            )
            yield overhead(label, medians[count, "learned"], lru, at_most=over_lru)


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
    snippet = Snippet(f"answer = cache.get({KEY})", {"cache": cache})
    shuffled = map(numbered_request, random.Random(0).sample(range(held.stop), held.stop))
    requests = list(islice((r for r in shuffled if snippet.answer(r) is not None), WORKING_SET))
    require(len(requests) > WORKING_SET * 0.8, "the working set is held")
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

"""The latency of a hit when the request and the response are CUDA tensors.

The peer hashes `request.cpu()`, keeps its responses on the GPU in a dict, and clones the one that
it finds. The target is set against that peer. The table also shows a peer that copies through a
pinned buffer. The floor does the least that any such cache must: it reads the request once, waits
for a result, and copies the response.
"""

import uuid
from collections.abc import Iterator

import torch
import xxhash

import servecore as sc
from bench.gpu.timing import DEVICE, OURS, compare, random_tensor
from bench.harness.table import KIB, MIB, Row, Timing, byte_size, overhead, speed_up
from bench.harness.timing import Snippet, fastest, require

REQUESTS = 4
CACHE_SIZE = "512MiB"
SPEED_UPS = {KIB: 1, 4 * MIB: 10, 64 * MIB: 100}
RESTORED_BYTES = 64 * MIB

PEER, PINNED_PEER = "xxhash(x.cpu()), dict, clone", "the same through a pinned buffer"
HITS = {
    OURS: "answer = cache.get(cache.key(request, model='m'))",
    PEER: "answer = table[digest(request.cpu().numpy())].clone()",
    PINNED_PEER: "pinned.copy_(request)\nanswer = table[digest(pinned_array)].clone()",
}
FLOORS = {
    "sum and clone": "request.sum().item()\nanswer = by_identity[id(request)].clone()",
    "cpu() and clone": "request.cpu()\nanswer = by_identity[id(request)].clone()",
}


def measure() -> Iterator[Row]:
    for size, target in SPEED_UPS.items():
        yield from hit(size, target)
    response = random_tensor(RESTORED_BYTES)
    upload, name = f"answer = source.to({DEVICE!r}, non_blocking=True)", f"bench-{uuid.uuid4().hex}"
    with sc.Cache(CACHE_SIZE, device=DEVICE) as cache:
        yield restore("device", cache, response, "clone", "answer = source.clone()")
    with sc.Cache(CACHE_SIZE) as cache:
        yield restore("host", cache, response.cpu().pin_memory(), "pinned copy", upload)
    with sc.Cache(CACHE_SIZE, shared=name) as cache:
        sc.Cache.unlink(name)
        yield restore("shared", cache, response.cpu().pin_memory(), "pinned copy", upload)


def hit(size: int, target: float) -> Iterator[Row]:
    pairs = [(random_tensor(size), random_tensor(size)) for _ in range(REQUESTS)]
    digest, pinned = xxhash.xxh3_128_intdigest, pairs[0][0].cpu().pin_memory()
    with sc.Cache(CACHE_SIZE, device=DEVICE) as cache:
        names = {
            "cache": cache,
            "digest": digest,
            "table": {digest(request.cpu().numpy().data): response for request, response in pairs},
            "by_identity": {id(request): response for request, response in pairs},
            "pinned": pinned,
            "pinned_array": pinned.numpy(),
        }
        snippets = {name: Snippet(code, names) for name, code in (HITS | FLOORS).items()}
        for request, response in pairs:
            require(cache.put(cache.key(request, model="m"), response), "the response is stored")
            for name, snippet in snippets.items():
                require(torch.equal(snippet.answer(request), response), f"{name} is correct")
        medians = compare(snippets, [request for request, _ in pairs])
        require(cache.stats().misses == 0, "every lookup hit")

    label, ours = f"hit, {byte_size(size)} in and out", medians[OURS]
    yield speed_up(label, ours, Timing(PEER, medians[PEER]), at_least=target)
    yield speed_up(label, ours, Timing(PINNED_PEER, medians[PINNED_PEER]))
    floor = fastest(medians, FLOORS)
    name = f"floor: {floor.name}, {medians[PEER] / floor.seconds:.1f}x as fast as the peer"
    yield speed_up(label, ours, Timing(name, floor.seconds))


def restore(kind: str, cache: sc.Cache, source: torch.Tensor, floor: str, code: str) -> Row:
    """Times `get` under a key that is already made, against a bare copy from the same memory."""
    key, response = cache.key("request", model="m"), source.to(DEVICE)
    require(cache.put(key, response), "the response is stored")
    names = {"cache": cache, "source": source}
    snippets = {OURS: Snippet("answer = cache.get(request)", names), floor: Snippet(code, names)}
    for name, snippet in snippets.items():
        require(torch.equal(snippet.answer(key), response), f"{name} is correct")
    medians = compare(snippets, [key])
    require(cache.stats().misses == 0, "every lookup hit")
    label = f"get, {byte_size(response.nbytes)} from the {kind} cache"
    return overhead(label, medians[OURS], Timing(f"floor: {floor}", medians[floor]), at_most=1.15)

"""How near to the card's memory bandwidth is the key of a large tensor made?

The bandwidth is the better of two: a sum, and a copy with its reads and writes both counted. Our
figure is the whole of `Cache.key`, so it includes the host's pass over the leaves' digests.
"""

from collections.abc import Iterator

import torch

import servecore as sc
from bench.gpu.timing import OURS, race, random_tensor
from bench.harness import Snippet, require
from bench.table import MIB, Row, byte_size

SIZE = 1024 * MIB
TARGET = 0.7


def measure() -> Iterator[Row]:
    tensor = random_tensor(SIZE)
    with sc.Cache("1MiB") as cache:
        names = {"cache": cache, "spare": torch.empty_like(tensor)}
        snippets = {
            OURS: Snippet("answer = cache.key(request, model='m')", names),
            "sum": Snippet("answer = request.sum()", names),
            "copy": Snippet("answer = spare.copy_(request)", names),
        }
        key = snippets[OURS].answer
        require(key(tensor) == key(tensor.clone()), "equal tensors have equal keys")
        for index in (0, len(tensor) // 2, -1):
            before = key(tensor)
            tensor[index] += 1
            require(key(tensor) != before, "the key covers the whole tensor")
        medians = race(snippets, [tensor])

    rates = {"sum": SIZE / medians["sum"], "copy": 2 * SIZE / medians["copy"]}
    best = max(rates, key=rates.__getitem__)
    ours = SIZE / medians[OURS]
    yield Row(
        f"digest of {byte_size(SIZE)}",
        f"{ours / 1e9:.0f} GB/s",
        f"{rates[best] / 1e9:.0f} GB/s (floor: {best})",
        f"{ours / rates[best]:.0%} of bandwidth",
        f">= {TARGET:.0%}",
        ours / rates[best] >= TARGET,
    )

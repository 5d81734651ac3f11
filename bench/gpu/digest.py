"""The speed of making a large tensor's key, as a share of the GPU's memory bandwidth.

The bandwidth is the higher of two measurements: a sum, and a copy whose reads and writes both
count. servecore's figure is the whole of `Cache.key`, so it includes hashing the leaf digests on
the host.
"""

from collections.abc import Iterator

import torch

import servecore as sc
from bench.gpu.timing import OURS, compare, random_tensor
from bench.harness.table import MIB, Row, byte_size
from bench.harness.timing import Snippet, require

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
        medians = compare(snippets, [tensor])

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

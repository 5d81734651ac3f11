"""The latency of a hit when the request and the response are JAX arrays on the GPU.

The peer hashes a host copy of the request, and keeps its responses in a dict. A JAX array cannot be
changed, so the peer does not copy its response.
"""

import importlib
import importlib.util
import os
from collections.abc import Iterator

import numpy as np
import xxhash

import servecore as sc
from bench.gpu.timing import DEVICE, OURS, ROUNDS
from bench.harness.table import KIB, MIB, Row, Timing, byte_size, speed_up
from bench.harness.timing import Snippet, interleave, require

PEER = "xxhash(host copy), dict"
HITS = {
    OURS: "answer = cache.get(cache.key(request, model='m')).block_until_ready()",
    # An array remembers its host copy, which a new request would not have.
    PEER: "answer = table[digest(np.asarray(request.copy()))]",
}


def measure(platform: str = "gpu", device: str | None = DEVICE) -> Iterator[Row]:
    """Yields nothing unless JAX is installed and can use the GPU."""
    if importlib.util.find_spec("jax") is None:
        return
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch has memory too
    jax, digest = importlib.import_module("jax"), xxhash.xxh3_128_intdigest
    if jax.default_backend() != platform:
        return
    for size in (KIB, 4 * MIB):
        host = np.random.default_rng(0).random((2, size // 4), np.float32)
        request, response = map(jax.device_put, host)
        with sc.Cache("64MiB", device=device) as cache:
            require(cache.put(cache.key(request, model="m"), response), "the response is stored")
            table = {digest(host[0].data): response}
            names = {"cache": cache, "digest": digest, "np": np, "table": table}
            snippets = {name: Snippet(code, names) for name, code in HITS.items()}
            for name, snippet in snippets.items():
                require(np.array_equal(snippet.answer(request), host[1]), f"{name} is correct")
            rounds = {name: snippet.round([request]) for name, snippet in snippets.items()}
            medians = interleave(rounds, ROUNDS)
        label = f"JAX hit, {byte_size(size)} in and out"
        yield speed_up(label, medians[OURS], Timing(PEER, medians[PEER]))

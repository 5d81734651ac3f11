"""The code of a whole hit, from request to answer, for servecore and for each peer cache.

A peer's key is one flat tuple: the model, the version and, for each input in name order, its name,
dtype, shape and one-shot XXH3-128. The peers' code is the fastest form found: plain loops are
faster than comprehensions, the dtype object is faster than its string, and a subscript is faster
than `get`. Peers do not check for a miss, a strided array or a nested value.

Every contender's answers are checked before it is timed.
"""

import copy
import os
from dataclasses import dataclass, field
from typing import Any

import cachebox
import lru
import moka_py
import numpy as np
import xxhash

import servecore as sc
from bench.harness.timing import Snippet, require
from bench.harness.workloads import Tensors, Workload
from servecore import _core

OURS = "servecore"
CACHE_SIZE = "256MiB"
PEER_ENTRIES = 1024

PEER_KEY = """
key = ("m", 1)
for name in sorted(request):
    array = {input_as_array}
    key += (name, array.dtype, array.shape, digest(array))
"""
PEER_COPY = """
stored = {lookup}
answer = {{}}
for name in stored:
    answer[name] = {copied_output}
"""


@dataclass(frozen=True)
class Library:
    """The code with which a peer converts a library's tensors to NumPy arrays and back."""

    input_as_array: str = "request[name]"
    copied_output: str = "stored[name].copy()"
    names: dict[str, Any] = field(default_factory=dict)


NUMPY = Library()


def ours(workload: Workload, *, copying: bool = True) -> Snippet:
    cache = sc.Cache(CACHE_SIZE)
    for request, response in workload.pairs():
        cache.put(cache.key(request, model="m", version=1), response)
    option = "" if copying else ", copy=False"
    code = f'answer = cache.get(cache.key(request, model="m", version=1){option})'
    return checked(OURS, Snippet(code, {"cache": cache}), workload, copying=copying)


def memoized(workload: Workload) -> Snippet:
    unanswered = list(workload.responses)

    @sc.Cache(CACHE_SIZE).memoize(model="m", version=1)
    def infer(request: Tensors) -> Tensors:
        require(unanswered, "memoize computes each request once")
        return unanswered.pop(0)

    for request in workload.requests:
        infer(request)
    return checked("memoize", Snippet("answer = infer(request)", {"infer": infer}), workload)


def peers(
    workload: Workload, *, copying: bool = True, library: Library = NUMPY
) -> dict[str, Snippet]:
    key_code = PEER_KEY.format(input_as_array=library.input_as_array)
    names = library.names | {"digest": xxhash.xxh3_128_digest}
    make_key = Snippet(key_code + "answer = key", names).answer
    entries = {
        make_key(request): {name: np.asarray(output) for name, output in response.items()}
        for request, response in workload.pairs()
    }
    snippets = {}
    for peer, (table, lookup) in _peer_tables(entries).items():
        copy_code = PEER_COPY.format(lookup=lookup, copied_output=library.copied_output)
        code = key_code + (copy_code if copying else f"answer = {lookup}")
        snippet = Snippet(code, names | {"table": table})
        snippets[peer] = checked(peer, snippet, workload, copying=copying)
    return snippets


def _peer_tables(entries: dict[Any, Tensors]) -> dict[str, tuple[object, str]]:
    """Returns each peer's table, holding `entries`, and its fastest lookup."""
    box: cachebox.LRUCache[Any, Tensors] = cachebox.LRUCache(PEER_ENTRIES, entries)
    lru_dict: lru.LRU[Any, Tensors] = lru.LRU(PEER_ENTRIES)
    moka: moka_py.Moka[Any, Tensors] = moka_py.Moka(PEER_ENTRIES, policy="lru")
    for key, response in entries.items():
        lru_dict[key] = response
        moka.set(key, response)
    return {
        "cachebox": (box, "table[key]"),
        "lru-dict": (lru_dict, "table[key]"),
        "moka-py": (moka, "table.get(key)"),
    }


def floors(workload: Workload) -> dict[str, Snippet]:
    """Returns the least work of a copying hit: hash the request once, and copy the response once.

    There is one snippet for the xxhash package, and one for servecore's own XXH3.
    """
    path = _core.digest_paths()[0]
    names = {
        "outputs": {id(request): response["output"] for request, response in workload.pairs()},
        "xxhash_digest": xxhash.xxh3_128_digest,
        "simd_digest": _core.digest,
        "secret": os.urandom(192),
        "path": path,
    }
    copy_output = "\nanswer = outputs[id(request)].copy()"
    return {
        "xxhash + copy": Snippet('xxhash_digest(request["input"])' + copy_output, names),
        f"{path} XXH3 + copy": Snippet(
            'simd_digest(request["input"], secret, path)' + copy_output, names
        ),
    }


def checked(name: str, snippet: Snippet, workload: Workload, *, copying: bool = True) -> Snippet:
    """Returns `snippet`, after checking its answers and that it copies only if `copying`."""
    for request, response in workload.pairs():
        first, second = snippet.answer(request), snippet.answer(copy.deepcopy(request))
        require(same(first, response) and same(second, response), f"{name} answers correctly")
        shared = np.shares_memory(np.asarray(first["output"]), np.asarray(second["output"]))
        require(shared != copying, f"{name} {'copies' if copying else 'lends'} its answer")
    return snippet


def same(answer: Tensors | None, response: Tensors) -> bool:
    if answer is None or answer.keys() != response.keys():
        return False
    return all(
        answer[name].dtype == output.dtype and np.array_equal(answer[name], output)
        for name, output in response.items()
    )

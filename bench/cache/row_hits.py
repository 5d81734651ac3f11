"""The latency of a batch in which every row hits.

256 lines of prose, each with an embedding of 384 floats, go through `memoize_rows` and through
plain Python loops over cachebox. The loops have every advantage: a table for this model alone, the
string itself as the key (Python has already cached its hash), and no check for a miss. The target
is set against a loop that gathers with `np.stack`. The table also shows faster ways to gather,
which need rows of a known shape.
"""

from collections.abc import Iterator
from typing import Any

import cachebox
import numpy as np
from numpy.typing import NDArray

import servecore as sc
from bench.cache.contenders import CACHE_SIZE, OURS, PEER_ENTRIES
from bench.harness.table import Row, speed_up
from bench.harness.timing import Snippet, compare, fastest, require
from corpus import python_reference_lines

ROWS, WIDTH = 256, 384

STACKING = {
    "cachebox + np.stack": "answer = np.stack([arrays[text] for text in request])",
    "cachebox, map + np.stack": "answer = np.stack(list(map(arrays.get, request)))",
}
OTHER_GATHERS = {
    "cachebox + np.concatenate": (
        "answer = np.concatenate([arrays[text] for text in request]).reshape(len(request), -1)"
    ),
    "cachebox + bytes join": (
        "joined = bytearray().join([blobs[text] for text in request])\n"
        "answer = np.frombuffer(joined, np.float32).reshape(len(request), -1)"
    ),
}


def measure() -> Iterator[Row]:
    texts = python_reference_lines()[:ROWS]
    embeddings = np.random.default_rng(0).random((ROWS, WIDTH), dtype=np.float32)
    known = {text: row.copy() for text, row in zip(texts, embeddings, strict=True)}
    snippets = {OURS: ours(known)} | loops(known)

    # The batch has copies of the stored strings, in a different order.
    order = np.random.default_rng(0).permutation(ROWS)
    batch = [texts[index].encode().decode() for index in order]
    for name, snippet in snippets.items():
        require(np.array_equal(snippet.answer(batch), embeddings[order]), f"{name} is correct")

    medians = compare(snippets, [batch])
    label = f"{ROWS} rows, all hits"
    yield speed_up(label, medians[OURS], fastest(medians, STACKING), at_least=4.5)
    yield speed_up(label, medians[OURS], fastest(medians, OTHER_GATHERS))


def ours(known: dict[str, NDArray[np.float32]]) -> Snippet:
    unanswered = dict(known)

    @sc.Cache(CACHE_SIZE).memoize_rows("texts", model="m", version=1)
    def embed(texts: list[str]) -> NDArray[np.float32]:
        require(unanswered, "memoize_rows computes each row once")
        return np.stack([unanswered.pop(text) for text in texts])

    embed(list(known))
    return Snippet("answer = embed(request)", {"embed": embed})


def loops(known: dict[str, NDArray[np.float32]]) -> dict[str, Snippet]:
    names: dict[str, Any] = {
        "np": np,
        "arrays": cachebox.LRUCache(PEER_ENTRIES, known),
        "blobs": cachebox.LRUCache(PEER_ENTRIES, {t: row.tobytes() for t, row in known.items()}),
    }
    return {name: Snippet(code, names) for name, code in (STACKING | OTHER_GATHERS).items()}

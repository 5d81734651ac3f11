"""A hit on a wrapped model, against the bare call.

A hit's time includes the check that the model's weights and settings have not changed.
"""

from collections.abc import Iterator

import numpy as np
from sentence_transformers import SentenceTransformer

import servecore as sc
from bench.cache.contenders import CACHE_SIZE
from bench.harness.table import Row, Timing, speed_up
from bench.harness.timing import Snippet, interleave, require
from corpus import python_reference_lines

ROUNDS = 31


def measure() -> Iterator[Row]:
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    cache = sc.Cache(CACHE_SIZE)
    snippets = {
        name: Snippet("answer = model.encode(request)", {"model": each})
        for name, each in {"wrapped": cache.wrap(model), "bare": model}.items()
    }
    lines = python_reference_lines()
    for label, request in {"one text": lines[0], "32 texts": lines[:32]}.items():
        answers = [snippets[name].answer(request) for name in ("wrapped", "wrapped", "bare")]
        require(np.allclose(answers[1], answers[2], atol=1e-5), "caching changes no answer")
        misses = cache.stats().misses
        medians = interleave(
            {name: each.round([request]) for name, each in snippets.items()}, ROUNDS
        )
        require(cache.stats().misses == misses, "every timed call hits")
        bare = Timing("the bare model", medians["bare"])
        yield speed_up(f"Wrapped MiniLM hit, {label}", medians["wrapped"], bare)

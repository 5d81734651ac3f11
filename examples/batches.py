"""One stream of batches, answered with no cache, a whole-request cache and a row cache."""

from dataclasses import dataclass

import numpy as np

import servecore as sc
from minilm import Embeddings, MiniLM
from replay import Run, replay
from zipf import zipf_stream

BATCH_SIZE = 32
# A row's last digits depend on the padding of the batch that computed it.
TOLERANCE = 1e-5


@dataclass(frozen=True)
class Comparison:
    no_cache: Run
    whole_request: Run
    rows: Run
    missed_rows_alone: Run  # The model on only each row's first appearance: the best case.
    request_hit_rate: float
    row_hit_rate: float

    def wrong_answers(self) -> int:
        """Counts the batches whose cached answer differs from the uncached answer."""
        return sum(
            answer.shape != expected.shape or not np.allclose(answer, expected, 0, TOLERANCE)
            for run in (self.whole_request, self.rows)
            for answer, expected in zip(run.answers, self.no_cache.answers, strict=True)
        )


def compare(model: MiniLM, lines: list[str], *, count: int, seed: int) -> Comparison:
    """Replays `count` batches drawn from `lines`. Both caches start empty."""
    stream = zipf_stream(lines, count * BATCH_SIZE, seed=seed)
    batches = [stream[start : start + BATCH_SIZE] for start in range(0, len(stream), BATCH_SIZE)]
    request_cache, row_cache = (
        sc.Cache("256MiB", policy="learned"),
        sc.Cache("256MiB", policy="learned"),
    )

    @request_cache.memoize(model="minilm")
    def embed_request(texts: list[str]) -> Embeddings:
        return model.embed(texts)

    @row_cache.memoize_rows("texts", model="minilm")
    def embed_rows(texts: list[str]) -> Embeddings:
        return model.embed(texts)

    runs = (
        Run(model.embed, batches),
        Run(embed_request, batches),
        Run(embed_rows, batches),
        Run(model.embed, _first_appearances(batches)),
    )
    replay(f"batches of {BATCH_SIZE}", *runs)
    return Comparison(*runs, request_cache.stats().hit_rate, row_cache.stats().hit_rate)


def _first_appearances(batches: list[list[str]]) -> list[list[str]]:
    seen: set[str] = set()
    unseen = []
    for batch in batches:
        unseen.append([text for text in dict.fromkeys(batch) if text not in seen])
        seen.update(batch)
    return unseen

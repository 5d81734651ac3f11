"""What batching by length saves one caller who embeds a whole corpus with a cold cache.

MiniLM embeds the distinct paragraphs of Python's reference, in one call that `memoize_rows` cuts
into batches of 32: by like length in characters or in tokens, or in order. The time includes
measuring the lengths. The function pads each batch to its longest text, truncated to 128 tokens,
and does not sort. The three take turns, each call with a new cache, and a figure is the median of
the calls. Every answer is compared with the model run directly.
"""

import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics

import numpy as np

import servecore as sc
from batches import TOLERANCE
from bench.harness.table import Row, Timing, speed_up
from bench.harness.timing import Round, interleave, require
from minilm import Embeddings, MiniLM

BATCH_SIZE = 32
ROUNDS = 3


def measure() -> Iterator[Row]:
    model, texts = MiniLM(), python_reference_paragraphs()
    expected = embed_directly(model, texts)

    def round_of(length: Callable[[str], int] | None) -> Round:
        def run() -> float:
            sizes = []
            with sc.Cache("256MiB") as cache:
                batching = sc.Batching(max_size=BATCH_SIZE, length=length)

                @cache.memoize_rows("texts", model="minilm", batch=batching)
                def embed(texts: list[str]) -> Embeddings:
                    sizes.append(len(texts))
                    return model.embed(texts)

                start = time.perf_counter()
                answer = embed(texts)
                seconds = time.perf_counter() - start
            require(sum(sizes) == len(texts), "each text runs once")
            require(max(sizes) <= BATCH_SIZE, f"no batch has more than {BATCH_SIZE} texts")
            require(np.allclose(answer, expected, 0, TOLERANCE), "batching changes no answer")
            return seconds

        return run

    lengths: dict[str, Callable[[str], int]] = {"len": len, "tokens": model.count_tokens}
    rounds = {name: round_of(length) for name, length in lengths.items()}
    medians = interleave(rounds | {"in order": round_of(None)}, ROUNDS)
    in_order = Timing("ours, batches in order", medians["in order"])
    for name in lengths:
        label = f"MiniLM, {len(texts):,} paragraphs, cold, length={name}"
        yield speed_up(label, medians[name], in_order, at_least=2)


def python_reference_paragraphs() -> list[str]:
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    return list(dict.fromkeys(" ".join(part.split()) for part in paragraphs if part.strip()))


def embed_directly(model: MiniLM, texts: list[str]) -> Embeddings:
    """Uses no cache. The texts are sorted only to save time."""
    order = np.argsort([len(text) for text in texts])
    batches = np.array_split(order, len(texts) // BATCH_SIZE)
    vectors = np.concatenate([model.embed([texts[i] for i in batch]) for batch in batches])
    return vectors[np.argsort(order)]

"""The kinds of traffic: for each, its model, its requests, and the batches that tuning tries.

Requests are made from a seed, so that every server gets the same ones. Two seeds share no row, so
each round starts with a cache that holds none of its rows.
"""

import bisect
import functools
import math
import pickle
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from bench.harness.table import KIB
from bench.serving.batching import models
from bench.serving.batching.models import Rows
from corpus import python_reference_lines
from zipf import zipf_stream

FEATURES, CLASSES, TREES = 20, 2, 100
TEXTS_PER_REQUEST = 8
REPEAT_SHARE = 0.6


@dataclass(frozen=True)
class Rounds:
    """A round ends when it has sent `requests` or run for `seconds`, and all are answered."""

    count: int
    requests: int
    seconds: float


@dataclass(frozen=True)
class Traffic:
    label: str
    model: str
    requests: Callable[[int, int], list[Rows]]  # from a count and a seed
    output_width: int
    batch_sizes: tuple[int, ...]  # in requests; tuning starts from the first size and wait
    waits_ms: tuple[int, ...]
    tuning: Rounds
    timing: Rounds
    target: float
    rows_repeat: bool = False
    uses_all_cores: bool = False  # If so, more processes cannot help, and are not tried.

    def write_weights(self, folder: Path) -> None:
        if self.model == "forest":
            (folder / models.FOREST_FILE).write_bytes(trained_forest())

    def load_model(self, folder: Path) -> models.Model:
        """Returns the model, to run directly. Any download happens here, not in a server."""
        self.write_weights(folder)
        return models.MODELS[self.model](folder)


@functools.cache
def trained_forest() -> bytes:
    from sklearn.datasets import make_classification
    from sklearn.ensemble import RandomForestClassifier

    x, y = make_classification(5000, FEATURES, n_informative=10, n_classes=CLASSES, random_state=0)
    # Triton's NumPy is older, and cannot read the arrays of protocol 5.
    return pickle.dumps(RandomForestClassifier(TREES, random_state=0).fit(x, y), protocol=4)


def random_rows(width: int, count: int, seed: int) -> list[Rows]:
    return list(np.random.default_rng(seed).standard_normal((count, 1, width), np.float32))


def zipf_texts(count: int, seed: int) -> list[Rows]:
    """Draws from as many lines as make REPEAT_SHARE of a stream this long repeat, on average."""
    lines, length = python_reference_lines(), count * TEXTS_PER_REQUEST

    def expected_distinct(choices: int) -> float:
        weights = 1 / np.arange(1, choices + 1)
        return float(np.sum(1 - (1 - weights / weights.sum()) ** length))

    wanted = (1 - REPEAT_SHARE) * length
    choices = bisect.bisect(range(len(lines)), wanted, lo=1, key=expected_distinct)
    # The tokenizer drops trailing spaces, so they make a text new to a cache at no cost in tokens.
    texts = [text.encode() + b" " * seed for text in lines[:choices]]
    stream = np.array(zipf_stream(texts, length, seed=seed), object)
    return list(stream.reshape(count, TEXTS_PER_REQUEST, 1))


def distinct_texts(count: int, seed: int) -> list[Rows]:
    """Returns lines that each end in a different number."""
    lines, length = python_reference_lines(), count * TEXTS_PER_REQUEST
    texts = [f"{lines[n % len(lines)]} {n}".encode() + b" " * seed for n in range(length)]
    return list(np.array(texts, object).reshape(count, TEXTS_PER_REQUEST, 1))


def repeat_share(requests: list[Rows]) -> float:
    """Returns the share of texts that are equal to an earlier one."""
    texts = np.concatenate(requests).ravel()
    return 1 - len(set(texts)) / len(texts)


SLEEP = Traffic(
    "5 ms model, all distinct",
    "sleep",
    functools.partial(random_rows, KIB // 4),
    output_width=KIB // 4,
    batch_sizes=(32, 16),
    waits_ms=(4, 0, 1, 10),
    tuning=Rounds(2, 6_000, 0.4),
    timing=Rounds(5, 15_000, 1.2),
    target=1,
)
FOREST = replace(
    SLEEP,
    label="random forest, all distinct",
    model="forest",
    requests=functools.partial(random_rows, FEATURES),
    output_width=CLASSES,
)
# These rounds end by count alone, so that the same rows repeat on a slow server as on a fast one.
MINILM = Traffic(
    f"MiniLM, {TEXTS_PER_REQUEST} texts a request",
    "minilm",
    zipf_texts,
    output_width=384,
    batch_sizes=(4, 1, 2),
    waits_ms=(1, 10),
    tuning=Rounds(2, 32, math.inf),
    timing=Rounds(3, 160, math.inf),
    target=2,
    rows_repeat=True,
    uses_all_cores=True,
)

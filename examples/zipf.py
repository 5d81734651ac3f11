"""Synthetic traffic in which a few requests are popular and most are rare."""

import random
from collections.abc import Sequence
from typing import TypeVar

T = TypeVar("T")


def zipf_stream(items: Sequence[T], length: int, *, seed: int) -> list[T]:
    """Draws `length` items, the k-th most popular in proportion to 1/k.

    The seed also decides which items are popular, so their order in `items` does not.
    """
    rng = random.Random(seed)
    by_popularity = rng.sample(items, len(items))
    weights = [1 / rank for rank in range(1, len(items) + 1)]
    return rng.choices(by_popularity, weights, k=length)

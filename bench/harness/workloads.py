"""The requests and responses that the benchmarks use. Each is a dict of one array."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

import servecore as sc

Tensors = dict[str, Any]

IMAGE_BYTES = 3 * 224 * 224 * 4
LOGITS_BYTES = 1000 * 4
IMAGE_LABEL = "602 kB in, 4 kB out"


@dataclass(frozen=True)
class Workload:
    requests: list[Tensors]
    responses: list[Tensors]

    def pairs(self) -> Iterable[tuple[Tensors, Tensors]]:
        return zip(self.requests, self.responses, strict=True)


def random_workload(request_bytes: int, response_bytes: int, *, count: int = 2) -> Workload:
    """Returns `count` random pairs. Cycling through two or more makes each hit reorder the LRU."""
    rng = np.random.default_rng(0)
    return Workload(
        [{"input": rng.random(request_bytes // 4, dtype=np.float32)} for _ in range(count)],
        [{"output": _response(rng, response_bytes)} for _ in range(count)],
    )


def _response(rng: np.random.Generator, size: int) -> Any:
    """Returns `size` random bytes, at the start of a larger allocation.

    On AMD's Zen 3, a copy is ten times slower if its destination is 16 bytes past its source,
    modulo the page size. Without the padding, malloc would put the peers' copies exactly there.
    """
    return rng.random((size + 1024) // 4, dtype=np.float32)[: size // 4]


def blank_response(size: int) -> Tensors:
    return {"output": np.ones(size, dtype=np.uint8)}


def numbered_request(number: int) -> Tensors:
    """Returns a request of 16 bytes that is different for each number."""
    return {"input": np.array([number, 0], dtype=np.int64)}


def put_numbered(cache: sc.Cache, numbers: Iterable[int], response: Tensors) -> None:
    """Stores `response` under each number's request, reusing one array to keep it quick."""
    request = numbered_request(0)
    array = request["input"]
    for number in numbers:
        array[0] = number
        cache.put(cache.key(request, model="m", version=1), response)


def fill(cache: sc.Cache, response: Tensors) -> range:
    """Stores numbered entries until the cache evicts, and returns the numbers still held."""
    stored, step = 0, 256
    while len(cache) == stored:
        put_numbered(cache, range(stored, stored + step), response)
        stored += step
    return range(stored - len(cache), stored)

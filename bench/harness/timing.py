"""Timing for a noisy machine: contenders take turns in short rounds, and each reports its median.

A contender is one implementation under measurement: servecore, or another library (a "peer").
"""

import random
import statistics
import time
import timeit
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from textwrap import indent
from typing import Any, TypeVar

from bench.harness.table import Timing

ROUNDS = 301
ROUND_SECONDS = 0.0005  # Well under a scheduler's time slice, so most rounds are uninterrupted.

Name = TypeVar("Name")
Round = Callable[[], float]  # Runs one round and returns its seconds per operation.


class InvalidMeasurementError(Exception):
    """A contender answered wrongly or skipped work, so its timing would mislead."""


def require(condition: object, expectation: str) -> None:
    if not condition:
        raise InvalidMeasurementError(f"expected that {expectation}")


def interleave(contenders: Mapping[Name, Round], rounds: int = ROUNDS) -> dict[Name, float]:
    """Returns each contender's median time. The contenders run in a new order every round."""
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    rng = random.Random(0)
    for _ in range(rounds):
        for name in rng.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def concurrent_round(work: Sequence[tuple[Executor, timeit.Timer]], repeats: int) -> Round:
    """Returns a round that runs each timer on its executor, and ends when the last finishes."""

    def run() -> float:
        start = time.perf_counter()
        for future in [executor.submit(timer.timeit, repeats) for executor, timer in work]:
            future.result()
        return (time.perf_counter() - start) / (repeats * len(work))

    return run


def fastest(medians: Mapping[str, float], names: Iterable[str]) -> Timing:
    name = min(names, key=medians.__getitem__)
    return Timing(name, medians[name])


def passes_in(seconds: float, timer: timeit.Timer) -> int:
    """Returns how many times `timer` must run its statement to take about `seconds`."""
    passes = 1
    while min(timer.repeat(2, passes)) < seconds * 0.7:
        passes *= 2
    return passes


@dataclass(frozen=True)
class Snippet:
    """Source code that computes `answer` from `request`, and the global names that it uses.

    The code is text so that `timeit` compiles it into the timing loop. Wrapping each contender in
    a function would add a tenth to the time of a small hit, and would distort the ratios.
    """

    code: str
    names: dict[str, Any]

    def answer(self, request: object) -> Any:
        scope = self.names | {"request": request}
        exec(self.code, scope)
        return scope["answer"]

    def timer(self, requests: Iterable[object]) -> timeit.Timer:
        """Returns a timer whose statement answers each of `requests` once."""
        # Keeping the last answer while the next is copied would use twice as much CPU cache.
        loop = "for request in requests:\n" + indent(self.code + "\ndel answer", "    ")
        return timeit.Timer(loop, globals=self.names | {"requests": requests})

    def round(self, requests: list[Any]) -> Round:
        """Returns a round that cycles through `requests` for about ROUND_SECONDS."""
        timer = self.timer(requests)
        passes = passes_in(ROUND_SECONDS, timer)

        def run() -> float:
            timer.timeit(1)  # Warms the CPU caches after the previous contender.
            return timer.timeit(passes) / (passes * len(requests))

        return run


def compare(snippets: Mapping[str, Snippet], requests: list[Any]) -> dict[str, float]:
    """Returns each snippet's median seconds per request."""
    return interleave({name: snippet.round(requests) for name, snippet in snippets.items()})

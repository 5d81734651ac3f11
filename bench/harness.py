"""Timing that survives a noisy machine: short rounds, interleaved in one run, and medians."""

import random
import statistics
import timeit
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from textwrap import indent
from typing import Any, TypeVar

from bench.table import Timing

ROUNDS = 301
ROUND_SECONDS = 0.0005  # Well under a scheduler's time slice, so most rounds are uninterrupted.

Name = TypeVar("Name")
Round = Callable[[], float]  # Runs one round and returns its seconds per operation.


class InvalidMeasurementError(Exception):
    """A contender did not do the work that its figure would claim."""


def require(condition: object, expectation: str) -> None:
    if not condition:
        raise InvalidMeasurementError(f"expected that {expectation}")


def interleave(contenders: Mapping[Name, Round], rounds: int = ROUNDS) -> dict[Name, float]:
    """Returns each contender's median. They take turns, in a new order every round."""
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    rng = random.Random(0)
    for _ in range(rounds):
        for name in rng.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name]())
    return {name: statistics.median(seconds) for name, seconds in samples.items()}


def fastest(medians: Mapping[str, float], names: Iterable[str]) -> Timing:
    name = min(names, key=medians.__getitem__)
    return Timing(name, medians[name])


def passes_in(seconds: float, timer: timeit.Timer) -> int:
    """Returns how often `timer` must run its statement to take about `seconds`."""
    passes = 1
    while min(timer.repeat(2, passes)) < seconds * 0.7:
        passes *= 2
    return passes


@dataclass(frozen=True)
class Snippet:
    """Code that turns `request` into `answer`, and the names that it uses.

    It is source text so that `timeit` compiles it into the timing loop. A function call around
    each contender would be a tenth of a small hit, and would blur the ratios.
    """

    code: str
    names: dict[str, Any]

    def answer(self, request: object) -> Any:
        scope = self.names | {"request": request}
        exec(self.code, scope)
        return scope["answer"]

    def timer(self, requests: Iterable[object]) -> timeit.Timer:
        """Returns a timer whose statement answers each of `requests` once."""
        # Whoever kept its last answer while copying the next would use twice the CPU cache.
        loop = "for request in requests:\n" + indent(self.code + "\ndel answer", "    ")
        return timeit.Timer(loop, globals=self.names | {"requests": requests})

    def round(self, requests: list[Any]) -> Round:
        """Returns a round that cycles through `requests` for about ROUND_SECONDS."""
        timer = self.timer(requests)
        passes = passes_in(ROUND_SECONDS, timer)

        def run() -> float:
            timer.timeit(1)  # The contender before this one has displaced its data.
            return timer.timeit(passes) / (passes * len(requests))

        return run


def race(snippets: Mapping[str, Snippet], requests: list[Any]) -> dict[str, float]:
    """Returns each snippet's median seconds per request."""
    return interleave({name: snippet.round(requests) for name, snippet in snippets.items()})

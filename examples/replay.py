"""Times several ways of answering one stream of requests, side by side."""

import random
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tqdm import tqdm

from minilm import Embeddings


@dataclass
class Run:
    """A way to embed, the requests to give it and, after `replay`, what came of them."""

    embed: Callable[[list[str]], Embeddings]
    requests: list[list[str]]
    answers: list[Embeddings] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def seconds_per_request(self) -> float:
        return self.seconds / len(self.requests)


def replay(title: str, *runs: Run) -> None:
    """Takes the runs through their requests in step, so a noisy moment slows all of them.

    They take each step in a new order, so none always inherits another's warm CPU caches.
    An empty request costs nothing and has no answer.
    """
    rng = random.Random(0)
    steps = range(len(runs[0].requests))
    redraw_seconds = 0.1 if sys.stderr.isatty() else 5  # A log keeps every redraw.
    for step in tqdm(steps, desc=title, unit="request", leave=False, mininterval=redraw_seconds):
        for run in rng.sample(runs, len(runs)):
            if request := run.requests[step]:
                start = time.perf_counter()
                answer = run.embed(request)
                run.seconds += time.perf_counter() - start
                run.answers.append(answer)

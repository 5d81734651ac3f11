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
    """An embedding function and its requests. `replay` fills in the answers and the time."""

    embed: Callable[[list[str]], Embeddings]
    requests: list[list[str]]
    answers: list[Embeddings] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def seconds_per_request(self) -> float:
        return self.seconds / len(self.requests)


def replay(title: str, *runs: Run) -> None:
    """Runs all the runs in lockstep, one request at a time, so that noise slows them equally.

    The order changes at each step, so no run always benefits from another's warm CPU caches.
    An empty request is skipped, and has no answer.
    """
    rng = random.Random(0)
    steps = range(len(runs[0].requests))
    redraw_seconds = 0.1 if sys.stderr.isatty() else 5  # A log file would keep every redraw.
    for step in tqdm(steps, desc=title, unit="request", leave=False, mininterval=redraw_seconds):
        for run in rng.sample(runs, len(runs)):
            if request := run.requests[step]:
                start = time.perf_counter()
                answer = run.embed(request)
                run.seconds += time.perf_counter() - start
                run.answers.append(answer)

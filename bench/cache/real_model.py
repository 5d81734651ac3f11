"""The time that row caching saves on a real model, and how close that is to the possible saving.

MiniLM embeds batches of 32 lines from a seeded Zipf stream, as in the demo. It runs in four ways:
with no cache, with a whole-request cache, with a row cache, and on only the rows not seen before.
The four take turns on each batch, and the caches start empty. Each figure is the mean time per
batch, in the median of a few replays.
"""

import statistics
from collections.abc import Iterable, Iterator

import batches
from bench.harness.table import Row, Timing, overhead, speed_up
from bench.harness.timing import require
from corpus import python_reference_lines
from minilm import MiniLM
from replay import Run

BATCHES = 40
REPLAYS = 3


def measure() -> Iterator[Row]:
    model, lines = MiniLM(), python_reference_lines()
    replays = [batches.compare(model, lines, count=BATCHES, seed=0) for _ in range(REPLAYS)]
    require(not any(replay.wrong_answers() for replay in replays), "caching changes no answer")

    rows = median(replay.rows for replay in replays)
    no_cache = Timing("no cache", median(replay.no_cache for replay in replays))
    whole = Timing("ours, whole requests", median(replay.whole_request for replay in replays))
    floor = Timing("missed rows alone", median(replay.missed_rows_alone for replay in replays))
    label = f"MiniLM batch, {replays[0].row_hit_rate:.0%} of rows hit"
    yield speed_up(label, rows, no_cache)
    yield speed_up(label, rows, whole)
    yield overhead(label, rows, floor, at_most=1.1)


def median(runs: Iterable[Run]) -> float:
    return statistics.median(run.seconds_per_request for run in runs)

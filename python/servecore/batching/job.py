"""What a caller puts in the queue. All times are seconds on `time.perf_counter`'s clock."""

import dataclasses
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any

_numbers = itertools.count()


@dataclasses.dataclass(slots=True, kw_only=True)
class Terms:
    """Where a job goes in the queue, and how long it may stay."""

    # When the caller began, so that one who takes over from another does not go to the back.
    arrived_at: float
    priority: int = 0  # the lowest runs first
    max_waiting: int | None = None  # of items at this priority, counting the job's own
    deadline: float = math.inf  # the caller then leaves, even if the job is running
    expires_at: float = math.inf  # if the job has not started by then, it fails
    delays_on_expiry: bool = False  # or else it goes behind the others at its priority


class Item:
    """The smallest piece of a job: a row, or a request that counts for `size` rows."""

    __slots__ = ("batch", "job", "length", "size", "work")

    def __init__(self, job: "Job", work: Any, size: int = 1, length: float = 0) -> None:
        self.job, self.work, self.size, self.length = job, work, size, length
        self.batch: object = None  # the batch that took it last


class Job:
    """One caller's items. They share a batch only with items of an equal `group`.

    A subclass holds the inputs and the results. The queue's `run` function may set `error`.
    """

    def __init__(self, group: Hashable, terms: Terms) -> None:
        self.group, self.terms = group, terms
        self.rank = terms.priority, False, terms.arrived_at, next(_numbers)  # False: not delayed
        self.expires_at = terms.expires_at
        self.unfinished: dict[Item, None] = {}
        self.batches: set[object] = set()  # those that are running some of its items
        self.error: BaseException | None = None
        self.is_done = self.has_left = False
        self.waiter: Any = None  # set by the queue: what the caller sleeps on
        self.runner: Any = None  # the waiter, if the caller's thread runs the batches that it heads

    def add(self, items: Iterable[Item]) -> None:
        self.unfinished.update(dict.fromkeys(items))

    def on_enter(self) -> None:
        """Called before the job is queued."""

    def on_exit(self) -> None:
        """Called, maybe twice, once the caller has left and none of the items is running."""


# Each job in a batch, with the `work` of its items there.
Parts = dict[Any, list[Any]]

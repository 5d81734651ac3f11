"""The items that wait, and which of them run next. Nothing here locks, sleeps or reads a clock.

Each method changes the list in one statement, so an interrupt cannot leave it half changed.
"""

import bisect
import dataclasses
import math
from collections.abc import Hashable
from operator import attrgetter

from servecore.batching.job import Item, Job

# A batch is chosen among the first this many batches' worth of items, so that a long queue is no
# slower than a short one.
_LOOKAHEAD = 8

_rank = attrgetter("job.rank")


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Policy:
    max_size: int
    max_wait: float = 0
    preferred_sizes: frozenset[int] = frozenset()  # a batch of such a size need not wait
    by_length: bool = False
    preserves_order: bool = False  # batches are runs of the queue, and are delivered in order


class WaitingItems:
    """In order of priority, and then of arrival."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._enough = max(policy.preferred_sizes, default=policy.max_size)
        self._lookahead = _LOOKAHEAD * policy.max_size if policy.max_size > 1 else 1
        self._smallest_ready = (
            0 if policy.preserves_order else min(policy.preferred_sizes, default=policy.max_size)
        )
        self._largest_item = 1
        self.items: list[Item] = []

    def must_all_wait(self) -> bool:
        """Whether there are certainly too few items for a batch to start before its time."""
        return len(self.items) * self._largest_item < self._smallest_ready

    def count_at(self, priority: int) -> int:
        start, end = (bisect.bisect(self.items, (p,), key=_rank) for p in (priority, priority + 1))
        return end - start

    def add(self, job: Job, items: list[Item]) -> None:
        """Add those of a job's items that are not here already."""
        for item in items:
            self._largest_item = max(self._largest_item, item.size)
        if not self.items or self.items[-1].job.rank < job.rank:
            self.items += items
        else:
            span = self._span_of(job)
            self.items[span] = dict.fromkeys((*items, *self.items[span]))

    def remove(self, job: Job) -> list[Item]:
        """Remove and return a job's items."""
        removed = self.items[span := self._span_of(job)]
        del self.items[span]
        return removed

    def take(self, batch: list[Item]) -> None:
        """Remove what `next_batch` has just returned."""
        if self.items[: len(batch)] == batch:
            del self.items[: len(batch)]
        else:
            taken, front = set(batch), slice(self._lookahead)
            self.items[front] = [item for item in self.items[front] if item not in taken]

    def next_batch(self, now: float) -> tuple[list[Item], float]:
        """Return the batch that starts next, and when. It is empty if there is none.

        A batch has the first item of its group, and groups go in order, so nothing starves.
        """
        if self._policy.max_size == 1 and self.items and not self.items[0].job.batches:
            return self.items[:1], now
        groups: dict[Hashable, list[Item]] = {}
        for item in self.items[: self._lookahead]:
            job = item.job
            if job.batches and job.runner:  # a thread's job is in one batch at a time
                continue
            if (group := groups.get(job.group)) is not None:
                group.append(item)
            elif groups and self._policy.preserves_order:  # the first group cannot grow
                return self._fill(next(iter(groups.values())), now)[0], now
            else:
                groups[job.group] = [item]
        soonest: tuple[list[Item], float] = [], math.inf
        for group in groups.values():
            if (found := self._fill(group, now))[1] <= now:
                return found
            if found[1] < soonest[1]:
                soonest = found
        return soonest

    def _fill(self, group: list[Item], now: float) -> tuple[list[Item], float]:
        policy = self._policy
        if policy.by_length and len(group) > policy.max_size:
            length = group[0].length
            group.sort(key=lambda item: abs(item.length - length))
        size = count = preferred_count = 0
        oldest = now
        for item in group:
            if count and size + item.size > policy.max_size:
                break
            size, count = size + item.size, count + 1
            if size in policy.preferred_sizes:
                preferred_count = count
            if item.job.terms.arrived_at < oldest:
                oldest = item.job.terms.arrived_at
        due_at = oldest + policy.max_wait
        if preferred_count and not (policy.max_wait and due_at <= now):
            return group[:preferred_count], now
        return group[:count], now if size >= self._enough or count < len(group) else due_at

    def _span_of(self, job: Job) -> slice:
        start = bisect.bisect_left(self.items, job.rank, key=_rank)
        return slice(start, bisect.bisect_right(self.items, job.rank, start, key=_rank))

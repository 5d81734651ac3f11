"""Which items run next, and when. The time is always 100."""

import random

import pytest

from servecore.batching.job import Item, Job, Terms
from servecore.batching.waiting import Policy, WaitingItems

NOW = 100


def queue_of(*jobs, **policy):
    waiting = WaitingItems(Policy(**policy))
    for each in jobs:
        waiting.add(each, list(each.unfinished))
    return waiting


def job(name, size=1, *, length=0, group=None, waited=0, priority=0):
    made = Job(group, Terms(arrived_at=NOW - waited, priority=priority))
    made.add([Item(made, name, size, length)])
    return made


def next_of(waiting):
    items, due_at = waiting.next_batch(NOW)
    return "".join(item.work for item in items), max(due_at - NOW, 0)


def take(waiting):
    items, _ = waiting.next_batch(NOW)
    waiting.take(items)
    return "".join(item.work for item in items)


def test_a_batch_waits_for_as_long_as_its_oldest_item_may():
    waiting = queue_of(job("a", waited=3), job("b"), max_size=3, max_wait=5)
    assert next_of(waiting) == ("ab", 2)


@pytest.mark.parametrize(("sizes", "batch"), [((1, 3), "ab"), ((2, 3), "a"), ((1, 1, 2, 1), "abc")])
def test_a_batch_that_cannot_grow_starts_at_once(sizes, batch):
    jobs = [job(name, size) for name, size in zip("abcd", sizes, strict=False)]
    assert next_of(queue_of(*jobs, max_size=4, max_wait=5)) == (batch, 0)


@pytest.mark.parametrize(
    ("count", "max_wait", "waited", "expected"),
    [
        (1, 5, 0, ("a", 5)),
        (3, 5, 0, ("ab", 0)),
        (5, 5, 0, ("abcd", 0)),
        (5, 0, 0, ("abcd", 0)),
        (5, 5, 6, ("abcde", 0)),  # past the delay, all that fits goes
    ],
)
def test_the_largest_preferred_size_goes_without_waiting(count, max_wait, waited, expected):
    jobs = [job(name, waited=waited) for name in "abcde"[:count]]
    waiting = queue_of(*jobs, max_size=8, max_wait=max_wait, preferred_sizes=frozenset({2, 4}))
    assert next_of(waiting) == expected


def test_a_full_group_passes_one_that_still_waits():
    jobs = job("a", group=1, waited=1), job("b", group=2), job("c", group=2)
    waiting = queue_of(*jobs, max_size=2, max_wait=5)
    assert (take(waiting), next_of(waiting)) == ("bc", ("a", 4))


def test_a_group_gathers_across_others_unless_the_order_is_preserved():
    jobs = job("a", group=1), job("b", group=2), job("c", group=1)
    assert next_of(queue_of(*jobs, max_size=4)) == ("ac", 0)
    assert next_of(queue_of(*jobs, max_size=4, max_wait=5, preserves_order=True)) == ("a", 0)


def test_priority_goes_before_arrival():
    jobs = job("a", priority=2, waited=9), job("b", priority=1), job("c", priority=1, waited=1)
    waiting = queue_of(*jobs, max_size=1)
    assert (waiting.count_at(1), waiting.count_at(2), waiting.count_at(3)) == (2, 1, 0)
    assert [take(waiting) for _ in jobs] == ["c", "b", "a"]


def test_like_lengths_go_together():
    jobs = [job(name, length=n) for name, n in zip("abcd", (5, 90, 100, 7), strict=True)]
    waiting = queue_of(*jobs, max_size=2, by_length=True)
    assert [take(waiting), take(waiting)] == ["ad", "bc"]


def test_no_length_starves():
    lengths, waiting = random.Random(0), queue_of(max_size=4, by_length=True)
    for _ in range(200):
        for _ in range(5):
            new = job("x", length=lengths.choice([1, 2, 3, 1000]))
            waiting.add(new, list(new.unfinished))
        oldest = waiting.items[0]
        take(waiting)
        assert oldest not in waiting.items
    assert len(waiting.items) == 200

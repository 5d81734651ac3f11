"""The queue under threads and tasks together, and under interrupts."""

import asyncio
import contextlib
import math
import random
import time

import pytest
from interrupts import interrupted_everywhere
from waiting import eventually

import servecore as sc
from servecore.batching.job import Item, Job, Terms
from servecore.batching.queue import BatchQueue
from servecore.batching.waiting import Policy


class Squares(Job):
    def __init__(self, numbers, group=None, **terms):
        super().__init__(group, Terms(arrived_at=time.perf_counter(), **terms))
        self.add(Item(self, number) for number in numbers)
        self.results, self.is_inside = [], False

    def on_enter(self):
        self.is_inside = True

    def on_exit(self):
        self.is_inside = False


def square(slot, parts):
    for job, numbers in parts.items():
        job.results += [number**2 for number in numbers]


@pytest.mark.parametrize("preserves_order", [False, True])
@pytest.mark.parametrize(("slots", "max_wait"), [(1, 0), (1, 2e-4), (3, 2e-4)])
def test_random_callers_each_get_their_own_results(threads, slots, max_wait, preserves_order):
    busy, faults, jobs = set(), [], []

    def run(slot, parts):
        if (
            slot in busy
            or len({job.group for job in parts}) > 1
            or sum(map(len, parts.values())) > 4
        ):
            faults.append(parts)
        busy.add(slot)
        time.sleep(1e-5)
        busy.remove(slot)
        if any(-1 in numbers for numbers in parts.values()):
            raise ArithmeticError
        square(slot, parts)

    policy = Policy(max_size=4, max_wait=max_wait, preserves_order=preserves_order)
    queue = BatchQueue("q", policy, run, slots=slots)

    def call(seed):
        chance = random.Random(seed)
        with asyncio.Runner() as runner:
            for _ in range(60):
                numbers = chance.sample(range(-1, 40), chance.randint(1, 6))
                deadline = time.perf_counter() + chance.choice([math.inf, math.inf, 0, 3e-4])
                jobs.append(job := Squares(numbers, chance.randrange(2), deadline=deadline))
                try:
                    runner.run(queue.async_run(job)) if seed % 2 else queue.run(job)
                except ArithmeticError:
                    assert -1 in numbers
                except sc.DeadlineExceeded:
                    assert time.perf_counter() >= deadline
                else:
                    assert -1 not in numbers
                    assert sorted(job.results) == sorted(number**2 for number in numbers)

    threads.map(call, range(6))
    eventually(lambda: not queue.running and not any(job.is_inside for job in jobs))
    queue.close()
    assert faults == []


@pytest.mark.parametrize("preserves_order", [False, True])
def test_an_interrupt_anywhere_loses_no_slot_and_no_other_callers_item(threads, preserves_order):
    """The interrupted caller heads a batch that another caller is in."""
    policy = Policy(max_size=2, max_wait=1e9, preserves_order=preserves_order)
    queue, waiting = (
        BatchQueue("q", policy, square, slots=1, report=lambda n: waiting.append(n)),
        [],
    )
    state = {}

    def prepare():
        state["ours"], state["theirs"] = Squares([2]), Squares([3])
        waiting.clear()
        state["other"] = threads.start(queue.run, state["theirs"])
        eventually(lambda: 1 in waiting)

    prepare()
    for _ in interrupted_everywhere(lambda: queue.run(state["ours"])):
        assert not state["ours"].is_inside
        while not state["other"].done():  # it still needs a companion
            with contextlib.suppress(sc.DeadlineExceeded):
                queue.run(Squares([4], deadline=time.perf_counter() + 0.002))
        assert set(state["theirs"].results) == {9}
        eventually(lambda: not queue.running)
        prepare()
    assert state["ours"].results == [4]
    queue.close()

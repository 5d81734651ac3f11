"""`memoize_rows(batch=)` on an async function."""

import asyncio

import numpy as np
import pytest
from waiting import DEADLINE

import servecore as sc


class Model:
    """Records its batches, and holds each one until `release` is set."""

    def __init__(self, cache, **batching):
        self.batches, self.release = [], asyncio.Event()

        @cache.memoize_rows("xs", batch=sc.Batching(**{"max_wait": 0, **batching}))
        async def negate(xs):
            self.batches.append(list(xs))
            await self.release.wait()
            if 13 in xs:
                raise KeyError(13)
            return [-x for x in xs]

        self.negate = negate

    async def start(self, *calls):
        tasks = []
        for call in calls:
            tasks.append(asyncio.create_task(self.negate(call)))
            await settle()
        return tasks

    async def finish(self, *tasks):
        self.release.set()
        return await asyncio.gather(*tasks, return_exceptions=True)


async def settle():
    for _ in range(10):
        await asyncio.sleep(0)


def run(main):
    return asyncio.run(asyncio.wait_for(main(), DEADLINE))


def test_tasks_that_start_together_share_one_batch_on_each_loop(cache):
    model = Model(cache)
    model.release.set()
    for first in 1, 4:

        async def main(first=first):
            return await asyncio.gather(
                *(model.negate([n, first]) for n in range(first, first + 3))
            )

        assert run(main) == [[-n, -first] for n in range(first, first + 3)]
    assert model.batches == [[1, 2, 3], [4, 5, 6]]


def test_a_batch_fills_while_the_function_is_busy_and_a_bad_row_fails_alone(cache):
    async def main():
        model = Model(cache)
        answers = await model.finish(*await model.start([1], [2], [13], [3]))
        assert model.batches[:2] == [[1], [2, 13, 3]]
        assert [answers[0], answers[1], type(answers[2]), answers[3]] == [
            [-1],
            [-2],
            KeyError,
            [-3],
        ]

    run(main)


def test_a_cancelled_callers_rows_are_dropped_unless_another_waits_for_them(cache):
    async def main():
        model = Model(cache)
        busy, cancelled, later, other = await model.start([1], [2, 3], [4], [3])
        cancelled.cancel()
        await settle()
        assert await model.finish(busy, later, other) == [[-1], [-4], [-3]]
        assert model.batches == [[1], [4, 3]]

    run(main)


def test_a_running_batch_outlives_its_caller_and_is_not_repeated(cache):
    async def main():
        model = Model(cache)
        cancelled, other = await model.start([1, 2], [2])
        cancelled.cancel()
        await settle()
        assert await model.finish(other) == [[-2]]
        assert await model.negate([1]) == [-1]
        assert model.batches == [[1, 2]]

    run(main)


def test_a_large_call_uses_all_of_the_concurrency(cache):
    async def main():
        model = Model(cache, max_size=2, concurrency=2)
        tasks = await model.start([1, 2, 3, 4, 5])
        assert model.batches == [[1, 2], [3, 4]]
        assert await model.finish(*tasks) == [[-1, -2, -3, -4, -5]]

    run(main)


def test_a_full_queue_refuses_at_once(cache):
    async def main():
        model = Model(cache, max_queue=1)
        tasks = await model.start([1], [2])
        with pytest.raises(sc.QueueFull):
            await model.negate([3])
        assert await model.finish(*tasks) == [[-1], [-2]]

    run(main)


def test_one_buffer_may_be_refilled_for_each_call(cache):
    async def main():
        model, buffer, tasks = Model(cache), np.zeros(1, int), []
        for number in range(5):
            buffer[:] = number
            tasks += await model.start(buffer)
        assert await model.finish(*tasks) == [[-number] for number in range(5)]
        assert await model.negate(np.arange(5)) == [0, -1, -2, -3, -4]

    run(main)


def test_a_loop_may_end_in_the_middle_of_a_batch(cache):
    model = Model(cache)
    run(lambda: model.start([1], [2]))
    model.release = asyncio.Event()
    model.release.set()
    assert run(lambda: model.negate([1, 2])) == [-1, -2]


def test_a_function_that_is_cancelled_from_inside_fails_its_callers_once(cache):
    @cache.memoize_rows("xs", batch=sc.Batching(max_wait=0))
    async def same(xs):
        if xs == [1]:
            raise asyncio.CancelledError
        return xs

    async def main():
        with pytest.raises(asyncio.CancelledError):
            await same([1])
        assert await same([2]) == [2]

    run(main)


def test_the_function_may_call_itself(cache):
    @cache.memoize_rows("ns", batch=sc.Batching(max_wait=0))
    async def factorial(ns):
        return [n * (await factorial([n - 1]))[0] if n else 1 for n in ns]

    async def main():
        assert await asyncio.gather(factorial([4]), factorial([3])) == [[24], [6]]

    run(main)

"""An `async def` whose caller changes an argument while it runs."""

import asyncio

import numpy as np
import pytest


async def double(x, note=None):
    await asyncio.sleep(0)
    return x * 2


async def started(call):
    task = asyncio.create_task(call)
    await asyncio.sleep(0)
    return task


@pytest.fixture(params=["memoize", "memoize_rows"])
def decorator(request, cache):
    names = ["x"] if request.param == "memoize_rows" else []
    return lambda **options: getattr(cache, request.param)(*names, **options)


def test_nothing_is_stored_and_a_waiter_gets_its_own_answer(decorator):
    memoized, buffer = decorator()(double), np.ones(1)

    async def main():
        first = await started(memoized(buffer))
        buffer[:] = 5
        waiter = memoized(np.ones(1))
        return [await waiter, await first, await memoized(np.ones(1))]

    assert asyncio.run(main()) == [2, 10, 2]


def test_a_waiter_that_takes_over_with_changed_arguments_stores_nothing(decorator, cache):
    buffer, gate = np.ones(1), asyncio.Event()

    @decorator()
    async def memoized(x):
        await gate.wait()
        return x * 2

    async def main():
        first, waiter = await started(memoized(np.ones(1))), await started(memoized(buffer))
        buffer[:] = 5
        first.cancel()
        gate.set()
        await waiter
        return await memoized(np.ones(1))

    assert asyncio.run(main()) == 2


def test_a_change_to_an_ignored_argument_does_not_matter(decorator, cache):
    memoized, note = decorator(ignore="note")(double), []

    async def main():
        task = await started(memoized(np.ones(1), note))
        note.append("changed")
        await task

    asyncio.run(main())
    assert cache.stats().entries == 1


def test_an_argument_that_can_no_longer_be_hashed_does_not_fail_the_call(decorator, cache):
    memoized, note = decorator()(double), []

    async def main():
        task = await started(memoized(np.ones(1), note))
        note.append(object())
        return await task

    assert (asyncio.run(main()), cache.stats().entries) == (2, 0)

"""A call whose arguments or dependencies change while it runs stores nothing."""

import asyncio

import numpy as np
import pandas as pd
import pytest


class Scaler:
    """An async function that reads its arguments only once it is released."""

    def __init__(self, cache, **options):
        self.release, self.calls = asyncio.Event(), 0

        async def scale(rows, settings):
            self.calls += 1
            await self.release.wait()
            return [int(n) * settings["by"] for n in np.ravel(rows)]

        self.scale = cache.memoize_rows("rows", **options)(scale)

    async def start(self, rows, settings=None):
        task = asyncio.create_task(self.scale(rows, settings or {"by": 10}))
        await asyncio.sleep(0)
        return task


def set_first(rows):
    getattr(rows, "iloc", rows)[0] = 7


@pytest.mark.parametrize("options", [{}, {"key": lambda rows, settings: np.ravel(rows)}])
@pytest.mark.parametrize("container", [list, np.array, pd.Series, pd.DataFrame])
def test_changed_row_is_neither_stored_nor_given_to_a_follower(cache, container, options):
    async def main():
        scaler, rows = Scaler(cache, **options), container([1, 2])
        leader = await scaler.start(rows)
        follower = await scaler.start(container([1, 2]))
        set_first(rows)
        scaler.release.set()
        await leader
        assert await follower == [10, 20]
        assert await scaler.scale(container([1, 2]), {"by": 10}) == [10, 20]
        assert scaler.calls == 2

    asyncio.run(main())


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (lambda rows, settings: settings.update(by=3), [3, 6]),
        (lambda rows, settings: settings.update(log=object()), [10, 20]),
        (lambda rows, settings: rows.append(3), [10, 20, 30]),
        (lambda rows, settings: rows.clear(), []),
    ],
)
def test_caller_gets_what_the_function_made_of_the_change(cache, change, expected):
    async def main():
        scaler, rows, settings = Scaler(cache), [1, 2], {"by": 10}
        task = await scaler.start(rows, settings)
        change(rows, settings)
        scaler.release.set()
        assert await task == expected

    asyncio.run(main())
    assert len(cache) == 0


def test_follower_that_takes_over_does_not_pick_rows_from_a_changed_list(cache):
    async def main():
        scaler, rows = Scaler(cache), [1, 1]
        leader, follower = await scaler.start([1]), await scaler.start(rows)
        rows[0] = 5
        leader.cancel()
        scaler.release.set()
        assert await follower == [50, 10]

    asyncio.run(main())
    assert len(cache) == 0


def test_audit_of_a_changed_call_reports_nothing(cache):
    async def main():
        scaler, settings = Scaler(cache, audit=1), {"by": 10}
        scaler.release.set()
        await scaler.scale([1], settings)
        scaler.release.clear()
        task = await scaler.start([1], settings)
        settings["by"] = 3
        scaler.release.set()
        assert await task == [10]
        assert scaler.scale.cache_info().audits == 0

    asyncio.run(main())


def test_rows_computed_while_a_dependency_changed_are_not_stored(cache):
    weights = {"by": 10}

    @cache.memoize_rows("rows", depends_on=[weights])
    def scale(rows, train):
        weights["by"] += train
        return [n * weights["by"] for n in rows]

    assert scale([1], 1) == [11]
    assert len(cache) == 0
    assert scale([1], 0) == [11]
    assert len(cache) == 1

"""`audit=` on `memoize`."""

import asyncio
import random

import numpy as np
import pytest

import servecore as sc


@pytest.fixture(params=["def", "async def"])
def audited(request, cache):
    """Return a function that memoizes, and gives a blocking call and `cache_info`."""

    def audited(function, **options):
        if request.param == "def":
            memoized = cache.memoize(**options)(function)
            return memoized, memoized.cache_info

        @cache.memoize(**options)
        async def memoized():
            return function()

        return lambda: asyncio.run(memoized()), memoized.cache_info

    return audited


def test_a_changed_answer_is_reported_and_the_cached_one_is_still_served(audited):
    answers = iter("aab")
    call, info = audited(lambda: next(answers), audit=1)
    assert [call(), call()] == ["a", "a"]
    with pytest.warns(sc.AuditWarning, match="It may sample"):
        assert call() == "a"
    assert info() == sc.CacheInfo(hits=2, misses=1, audits=2, mismatches=1)


def test_a_difference_within_the_tolerance_is_no_mismatch(audited):
    answers = iter([{"y": np.array([value])} for value in (1.0, 1.05, 1.2)])
    call, info = audited(lambda: next(answers), audit=1, rtol=0.1)
    call(), call()
    with pytest.warns(sc.AuditWarning):
        call()
    assert (info().audits, info().mismatches) == (2, 1)


def test_a_share_of_hits_is_audited_without_drawing_from_the_users_generator(cache):
    memoized, state = cache.memoize(audit=0.5)(lambda: 1), random.getstate()
    for _ in range(1001):
        memoized()
    assert 350 < memoized.cache_info().audits < 650  # nine standard deviations
    assert random.getstate() == state


def test_the_warning_points_at_the_caller(cache):
    sample = cache.memoize(audit=1)(lambda: random.random() + random.getrandbits(40))
    sample()
    with pytest.warns(sc.AuditWarning) as caught:
        sample()
    assert caught[0].filename == __file__


@pytest.mark.parametrize("options", [{"audit": 2}, {"audit": float("nan")}, {"rtol": -1}])
def test_bad_options_are_refused(cache, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        cache.memoize(**options)

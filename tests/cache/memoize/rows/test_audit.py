"""`audit=` recomputes a share of hits, to show when rows are not independent."""

import numpy as np
import pytest

import servecore as sc


def audit_counts(function):
    return function.cache_info().audits, function.cache_info().mismatches


def test_rows_that_depend_on_their_batch_are_reported(cache):
    @cache.memoize_rows("x", audit=1.0)
    def quantise(x):
        return x / x.max()

    quantise(np.array([1.0, 2.0, 8.0]))
    assert audit_counts(quantise) == (0, 0)
    with pytest.warns(sc.AuditWarning, match="quantise") as caught:
        quantise(np.array([1.0, 2.0]))
    assert caught[0].filename == __file__
    assert audit_counts(quantise) == (2, 2)
    quantise.cache_clear()
    assert audit_counts(quantise) == (0, 0)


def test_audit_of_a_partly_missed_batch_computes_each_row_once(cache):
    seen = []
    double = cache.memoize_rows("ids", audit=1.0)(lambda ids: seen.extend(ids) or np.array(ids) * 2)
    double([1, 2])
    assert double([2, 3, 1]).tolist() == [4, 6, 2]
    assert sorted(seen[2:]) == [1, 2, 3]
    assert audit_counts(double) == (2, 0)


@pytest.mark.parametrize("batch_size", [1, 100])
@pytest.mark.parametrize(
    ("share", "low", "high"), [(0.0, 0, 0), (0.1, 280, 520), (1.0, 4000, 4000)]
)
def test_audit_recomputes_its_share_of_hits(cache, share, low, high, batch_size):
    computed = []
    function = cache.memoize_rows("ids", audit=share)(lambda ids: computed.extend(ids) or ids)
    batch = list(range(batch_size))
    for _ in range(1 + 4000 // batch_size):
        assert function(batch) == batch
    # The bounds are more than six standard deviations from the mean.
    assert low <= len(computed) - batch_size == function.cache_info().audits <= high


def rerun(cache, first, second, **tolerance):
    outputs = iter([first, second])
    function = cache.memoize_rows("ids", audit=1.0, **tolerance)(lambda ids: next(outputs))
    function([0]), function([0])
    return audit_counts(function)


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        (np.float32([1]), np.float32([1 + 2**-23]), {}),
        ([{"score": 1.0}], [{"score": 1 + 1e-12}], {}),
        (np.array([[np.nan, np.inf]]), np.array([[np.nan, np.inf]]), {}),
        (np.array([100.0]), np.array([101.0]), {"rtol": 0.02, "atol": 0}),
        (np.array([0.0]), np.array([0.01]), {"rtol": 0, "atol": 0.02}),
        ((np.array(["a"]), None), (np.array(["a"]), None), {}),
    ],
)
def test_difference_within_the_tolerance_passes(cache, first, second, tolerance):
    assert rerun(cache, first, second, **tolerance) == (1, 0)


@pytest.mark.parametrize(
    ("first", "second", "tolerance"),
    [
        (np.array([100.0]), np.array([103.0]), {"rtol": 0.02, "atol": 0}),
        (np.array([0.0]), np.array([0.03]), {"rtol": 0.1, "atol": 0.02}),
        (np.array([1.0]), np.array([np.nan]), {}),
        (np.array([10**9]), np.array([10**9 + 1]), {}),
        (["cat"], ["dog"], {}),
        ([np.zeros(1)], [np.zeros(2)], {}),
        ({"a": np.zeros(1), "b": [1]}, {"a": np.zeros(1), "b": [2]}, {}),
    ],
)
def test_difference_beyond_the_tolerance_warns(cache, first, second, tolerance):
    with pytest.warns(sc.AuditWarning):
        assert rerun(cache, first, second, **tolerance) == (1, 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_tensors_are_audited_by_value(cache, dtype):
    torch = pytest.importorskip("torch")
    ones = torch.ones(1, 4, dtype=getattr(torch, dtype), requires_grad=True)
    assert rerun(cache, ones, ones * 1) == (1, 0)
    with pytest.warns(sc.AuditWarning):
        assert rerun(cache, ones, ones * 2) == (1, 1)

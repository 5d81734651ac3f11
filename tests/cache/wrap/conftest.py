"""Compares a wrapped model's answers with the bare model's."""

import numpy as np
import pytest


def assert_alike(actual, expected):
    """Equal in every way, except that floats from another batch may be rounded differently."""
    assert type(actual) is type(expected)
    library = type(expected).__module__.partition(".")[0]
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_alike(list(actual.values()), list(expected.values()))
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected)
        if all(type(item) is float for item in (*actual, *expected)):
            return assert_alike(np.array(actual), np.array(expected))
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif library == "pandas":
        import pandas as pd

        compare = getattr(pd.testing, f"assert_{'frame' if expected.ndim == 2 else 'series'}_equal")
        compare(actual, expected)
    elif library == "polars":
        from polars.testing import assert_frame_equal

        assert_frame_equal(actual, expected)
    elif library == "scipy":
        assert_alike(actual.toarray(), expected.toarray())
    elif library == "torch":
        assert_alike(actual.numpy(), expected.numpy())
    elif np.asarray(expected).dtype.kind == "f":
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture
def check(cache):
    """Make a call wrapped and then bare, compare them, and return the first's (hits, misses).

    A call that goes straight to the model gives (0, 0).
    """

    def check(method, /, *args, **kwargs):
        before = cache.stats()
        answer = method(*args, **kwargs)
        after = cache.stats()
        bare = getattr(method.__self__.__wrapped__, method.__name__)
        assert_alike(answer, bare(*args, **kwargs))
        return after.hits - before.hits, after.misses - before.misses

    return check


@pytest.fixture(scope="session")
def alike():
    return assert_alike

"""A program written against any release keeps working."""

import public_api
import pytest


@pytest.fixture(scope="module")
def current():
    return public_api.facts()


def test_everything_that_was_released_is_still_there(current):
    assert public_api.broken(public_api.pinned(), current) == []


def test_everything_public_is_pinned(current):
    """api.txt says how to add what is new."""
    assert sorted(set(current) - set(public_api.pinned())) == []


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        ("f(a, b=1, *, c=None, d=2)", False),
        ("f(a, b=1, e=0, *, c=None)", False),
        ("f(a=0, b=1, c=None)", False),
        ("f(a, b=2, *, c=None)", True),
        ("f(a, *, b=1, c=None)", True),
        ("f(a, /, b=1, *, c=None)", True),
        ("f(x, b=1, *, c=None)", True),
        ("f(a, b=1)", True),
        ("f(a, b=1, *, c)", True),
        ("f(a, b=1, *, c=None, d)", True),
        ("async f(a, b=1, *, c=None)", True),
        ("g(a, b=1, *, c=None)", True),
    ],
)
def test_a_signature_may_only_accept_more(now, breaks):
    assert bool(public_api.broken(["f(a, b=1, *, c=None)"], [now])) is breaks

"""Properties that hold for any tree."""

import collections
import copy
import dataclasses

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

import servecore as sc
from servecore import _core

Couple = collections.namedtuple("Couple", "left right")


@dataclasses.dataclass
class Wrapper:
    inner: object


dtypes = st.one_of(
    hnp.boolean_dtypes(),
    hnp.integer_dtypes(),
    hnp.unsigned_integer_dtypes(),
    hnp.floating_dtypes(),
    hnp.complex_number_dtypes(),
    hnp.datetime64_dtypes(),
    hnp.timedelta64_dtypes(),
    hnp.byte_string_dtypes(),
    hnp.unicode_string_dtypes(endianness="="),
)
arrays = hnp.arrays(dtypes, hnp.array_shapes(min_dims=0, min_side=0, max_side=5))
text = st.text(st.characters(exclude_categories=()))
names = st.none() | st.booleans() | st.integers() | text | st.binary()
leaves = names | st.floats() | arrays | arrays.map(np.transpose)
trees = st.recursive(
    leaves,
    lambda children: st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.dictionaries(names, children, max_size=4),
        st.builds(Couple, children, children),
        st.builds(Wrapper, children),
    ),
    max_leaves=10,
)

# So few leaves that pairs are often equal, or differ only in where their brackets fall.
lookalikes = st.recursive(
    st.sampled_from([None, 0, False, 0.0, "", b"", "a", "aa"]),
    lambda children: st.lists(children, max_size=2) | st.lists(children, max_size=2).map(tuple),
    max_leaves=4,
)

seeded = settings(
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)


@seeded
@given(tree=trees)
def test_any_tree_comes_back_exactly(round_trip, assert_same, tree):
    assert_same(round_trip(tree), tree)
    assert_same(round_trip(tree, copy=False), tree)
    assert_same(_core.decode(_core.encode(tree)), tree)


@seeded
@given(tree=trees, exact=st.booleans())
def test_any_request_finds_the_answer_to_its_copy(tree, exact):
    with sc.Cache("1MiB", exact=exact) as cache:
        cache.put(cache.key(tree, model="m"), "answer")
        assert cache.get(cache.key(copy.deepcopy(tree), model="m")) == "answer"


@seeded
@given(requests=st.lists(lookalikes, min_size=2, max_size=12))
def test_keys_are_equal_exactly_when_requests_are(requests):
    with sc.Cache("1MiB") as cache:
        keys = [cache.key(request, model="m") for request in requests]
    spelled = [repr(request) for request in requests]
    assert [keys.index(key) for key in keys] == [spelled.index(word) for word in spelled]


@pytest.mark.slow
@settings(seeded, max_examples=120)
@given(tree=trees, exact=st.booleans(), requests=st.lists(lookalikes, min_size=2, max_size=12))
def test_properties_hold_for_many_more_trees(round_trip, assert_same, tree, exact, requests):
    test_any_tree_comes_back_exactly.hypothesis.inner_test(round_trip, assert_same, tree)
    test_any_request_finds_the_answer_to_its_copy.hypothesis.inner_test(tree, exact)
    test_keys_are_equal_exactly_when_requests_are.hypothesis.inner_test(requests)

"""What cannot come back faithfully raises, and says where it was found."""

import collections
import dataclasses
import re

import numpy as np
import pytest


class Unknown:
    def __repr__(self):
        return "Unknown()"

    def __reduce__(self):
        raise AssertionError("the cache must not pickle")


@dataclasses.dataclass
class Record:
    field: object


Named = collections.namedtuple("Named", "field")


def subclass_of(base):
    return type(f"Custom_{base.__name__}", (base,), {})


def record_with_a_stray_attribute():
    record = Record(1)
    record.stray = 2
    return record


UNSUPPORTED = {
    "unknown class": Unknown(),
    "function": len,
    "class object": Record,
    "slice": slice(1),
    "set of objects": {1, Unknown()},
    "generator": (n for n in range(2)),
    "defaultdict": collections.defaultdict(list),
    "stray attribute": record_with_a_stray_attribute(),
    "masked array": np.ma.array([1, 2], mask=[0, 1]),
    "array subclass": np.ones(2).view(subclass_of(np.ndarray)),
    "scalar subclass": subclass_of(np.float32)(1),
    "fields of a number": np.zeros(2, ("i4", [("low", "i2"), ("high", "i2")])),
    "field with metadata": np.zeros(2, [("a", np.dtype("f4", metadata={"unit": "m"}))]),
    "field of objects": np.array([(Unknown(),)], [("a", "O")]),
    "empty field": np.zeros(2, [("a", "i4", 0), ("b", "i4")]),
    "dtype without a size": np.dtype("U"),
    "dtype with a shape": np.dtype(("i4", 2)),
    "no fields": np.zeros(2, []),
    "dtype with metadata": np.zeros(2, np.dtype("f4", metadata={"unit": "m"})),
    "object array of objects": np.array(["a", Unknown()], dtype=object),
    **{
        f"{base.__name__} subclass": subclass_of(base)()
        for base in (str, bytes, int, float, list, tuple, dict, set, frozenset, complex, bytearray)
    },
}


@pytest.fixture(params=["request", "response"])
def role(request):
    return request.param


@pytest.fixture
def submit(cache, role):
    """Hand a tree to the cache as a request or as a response."""
    if role == "request":
        return lambda tree: cache.key(tree, model="m")
    return lambda tree: cache.put(cache.key(0, model="m"), tree)


def nested(levels, wrap=lambda tree: [tree]):
    tree = "leaf"
    for _ in range(levels):
        tree = wrap(tree)
    return tree


@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_unsupported_value_is_refused(cache, submit, role, kind):
    with pytest.raises(TypeError, match=re.escape(f'{role}["image"]')):
        submit({"before": np.ones(500), "image": UNSUPPORTED[kind]})
    assert len(cache) == 0


@pytest.mark.parametrize(
    ("tree", "path"),
    [
        (Unknown(), ""),
        ([1, (2, 3, Unknown())], "[1][2]"),
        ([Record(Unknown())], "[0].field"),
        ({"a": 1, "b": Named({7: Unknown()})}, '["b"].field[7]'),
        ({"z": [Unknown()], "a": 1}, '["z"][0]'),
    ],
)
def test_error_names_the_path_and_the_type(submit, role, tree, path):
    with pytest.raises(TypeError, match=re.escape(role + path) + r"[: ].*Unknown"):
        submit(tree)


def test_unsupported_dict_name_is_refused(submit):
    with pytest.raises(TypeError, match="Unknown"):
        submit({Unknown(): 1})


def test_cycle_is_refused_with_its_path(submit, role):
    record = Record(None)
    tree = {"loop": [record]}
    record.field = tree
    with pytest.raises(ValueError, match=re.escape(f'{role}["loop"]')):
        submit(tree)


def test_64_levels_of_nesting_are_accepted(round_trip, share_an_entry):
    assert round_trip(nested(64)) == nested(64)
    assert not share_an_entry(nested(64), nested(63))


@pytest.mark.parametrize("levels", [65, 2000])
@pytest.mark.parametrize("wrap", [lambda t: [t], lambda t: {"a": t}, Record, Named])
def test_deeper_nesting_is_refused_with_the_limit(submit, wrap, levels):
    with pytest.raises(ValueError, match="64"):
        submit(nested(levels, wrap))


@pytest.mark.slow
def test_tree_that_expands_without_bound_is_refused(submit):
    with pytest.raises(ValueError, match="values"):
        submit(nested(12, lambda tree: [tree] + [None] * 1000 + [tree] * 30))

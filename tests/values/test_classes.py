"""Namedtuples, dataclasses and registered classes as nodes of a tree.

The class registry lasts as long as the process, so no two tests share a class name.
"""

import enum
from collections import namedtuple
from dataclasses import dataclass, field, make_dataclass
from typing import NamedTuple

import numpy as np
import pytest

import servecore as sc

Pair = namedtuple("Pair", "first second")


class Scored(NamedTuple):
    label: str
    scores: np.ndarray


@dataclass
class Output:
    logits: object
    extra: object = None


@dataclass
class LongerOutput(Output):
    hidden: object = None


@dataclass(frozen=True, slots=True, kw_only=True)
class Frozen:
    first: int
    second: int


@dataclass
class Doubled:
    value: int
    square: int = field(init=False)

    def __post_init__(self):
        self.value *= 2
        self.square = self.value**2


@pytest.mark.parametrize(
    "value",
    [
        Pair(1, [2.0]),
        Scored("cat", np.ones(3, np.float32)),
        Output(np.eye(2), {"pair": Pair(Output(1), None)}),
        LongerOutput(1, 2, 3),
        Frozen(first=1, second=2),
        Doubled(3),
        make_dataclass("Nothing", [])(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_record_comes_back_as_its_own_class(round_trip, assert_same, value):
    assert_same(round_trip(value), value)


def test_records_with_equal_contents_and_other_classes_miss(cache):
    requests = [(1, 2), Pair(1, 2), Scored(1, 2), Output(1, 2), Frozen(first=1, second=2)]
    requests.append({"first": 1, "second": 2})
    assert len({cache.key(request, model="m") for request in requests}) == len(requests)


def test_equal_records_match(share_an_entry):
    assert share_an_entry(Output(np.ones(2), Pair(1, 2)), Output(np.ones(2), Pair(1, 2)))


def test_class_registered_with_functions_goes_through_them(round_trip, share_an_entry):
    class Vocabulary:
        def __init__(self, words):
            self.words = set(words)

    sc.register_node(
        Vocabulary,
        flatten=lambda vocabulary: {"words": sorted(vocabulary.words)},
        unflatten=lambda tree: Vocabulary(tree["words"]),
    )
    [found] = round_trip([Vocabulary("ba")])
    assert type(found) is Vocabulary
    assert found.words == {"a", "b"}
    assert share_an_entry(Vocabulary("ab"), Vocabulary("ba"))
    assert not share_an_entry(Vocabulary("ab"), Vocabulary("ac"))
    assert not share_an_entry(Vocabulary("ab"), {"words": ["a", "b"]})


def test_plain_class_goes_by_its_attributes_once_registered(round_trip, assert_same):
    class Box:
        def __init__(self, corners, label):
            self.corners, self.label = np.array(corners), label

    with pytest.raises(TypeError, match="Box"):
        round_trip(Box([0, 1], "cat"))
    sc.register_node(Box)
    found = round_trip(Box([0, 1], "cat"))
    assert type(found) is Box
    assert_same(vars(found), {"corners": np.array([0, 1]), "label": "cat"})


def test_slots_count_as_attributes(round_trip, share_an_entry):
    class Span:
        __slots__ = ("start",)

        def __init__(self, start):
            self.start = start

    sc.register_node(Span)
    assert round_trip(Span(4)).start == 4
    assert not share_an_entry(Span(4), Span(5))


def test_registering_a_class_does_not_admit_its_subclasses(round_trip):
    class Base:
        pass

    class Derived(Base):
        pass

    sc.register_node(Base)
    with pytest.raises(TypeError, match="Derived"):
        round_trip(Derived())


@pytest.mark.parametrize("base", [enum.Enum, enum.IntEnum])
def test_registered_enum_comes_back_as_the_same_member(round_trip, share_an_entry, base):
    colour = base(f"Colour{base.__name__}", "RED GREEN")
    sc.register_node(colour)
    assert round_trip(colour.GREEN) is colour.GREEN
    for other in (colour.RED, "GREEN", colour.GREEN.value):
        assert not share_an_entry(colour.GREEN, other)


def test_error_in_flatten_reaches_the_caller_and_stores_nothing(cache):
    class Broken:
        pass

    sc.register_node(Broken, flatten=lambda _: 1 / 0, unflatten=lambda _: Broken())
    with pytest.raises(ZeroDivisionError):
        cache.put(cache.key(0, model="m"), [np.ones(100), Broken()])
    assert len(cache) == 0


def test_flatten_and_unflatten_may_use_the_cache(cache, put_all):
    class Reentrant:
        pass

    def lookup(_):
        return cache.get(cache.key("inner", model="m"))

    put_all(cache, ["inner"], "nested")
    sc.register_node(Reentrant, flatten=lookup, unflatten=lambda tree: (tree, lookup(tree)))
    [key] = put_all(cache, [["before", Reentrant()]], ["before", Reentrant(), "after"])
    assert cache.get(key) == ["before", ("nested", "nested"), "after"]


@pytest.mark.slow
def test_flatten_that_empties_its_parent_cannot_crash_the_encoder(run_python):
    printed = run_python("""
        import numpy as np
        import servecore as sc

        class Shrinker:
            pass

        def flatten(_):
            parent.clear()
            return [np.full(1 << 17, 9.0) for _ in range(4)]

        sc.register_node(Shrinker, flatten, lambda _: None)
        cache = sc.Cache("16MiB")
        for index, wrap in enumerate([list, lambda items: dict(enumerate(items))]):
            parent = wrap([np.ones(1 << 17), Shrinker(), np.ones(1 << 17)])
            key = cache.key(index, model="m")
            try:
                cache.put(key, parent)
            except (RuntimeError, ValueError):
                continue
            assert cache.get(key)[0].sum() == 1 << 17
        print("survived")
    """)
    assert printed == "survived"


@pytest.mark.parametrize("define", [namedtuple, make_dataclass])
def test_two_classes_with_one_name_are_never_confused(cache, put_all, share_an_entry, define):
    old, new = (define(f"Twin_{define.__name__}", ["x"]) for _ in range(2))
    [before] = put_all(cache, ["before"], old(1))
    [of_new] = put_all(cache, ["new"], new(2))
    [of_old] = put_all(cache, ["old"], old(3))
    assert cache.get(before, "miss") == "miss"
    assert type(cache.get(of_new)) is new
    assert type(cache.get(of_old)) is old
    assert (cache.stats().hits, cache.stats().misses) == (2, 1)
    assert not share_an_entry(old(1), new(1))


def test_entry_lost_to_a_name_clash_can_be_stored_again(cache, put_all):
    old, new = (namedtuple("Reloaded", "x") for _ in range(2))
    [key] = put_all(cache, ["request"], old(1))
    put_all(cache, ["other"], new(1))
    assert cache.get(key) is None
    assert cache.put(key, new(2))
    assert cache.get(key) == (2,)


def test_classes_with_one_name_and_other_fields_do_not_clash(cache, put_all):
    narrow, wide = namedtuple("Revised", "x"), namedtuple("Revised", "x y")
    [first] = put_all(cache, [1], narrow(1))
    [second] = put_all(cache, [2], wide(1, 2))
    assert (type(cache.get(first)), type(cache.get(second))) == (narrow, wide)

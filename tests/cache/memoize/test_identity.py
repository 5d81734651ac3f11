"""Whose answer is it? Functions, closures and instances share only when told to."""

import copy
import dataclasses
import gc
import pickle
import weakref

import pytest


@pytest.fixture
def scaler(cache):
    """Make a class whose memoized method depends on the instance."""

    def scaler(base=object, **options):
        class Scaler(base):
            def __init__(self, factor):
                self.factor = factor

            @cache.memoize(**options)
            def scale(self, x):
                return x * self.factor

        return Scaler

    return scaler


def multiplier(factor):
    return lambda x: x * factor


@pytest.mark.parametrize("version", [None, 1])
def test_two_functions_with_one_model_do_not_share(cache, version):
    @cache.memoize(model="m", version=version)
    def double(x):
        return 2 * x

    @cache.memoize(model="m", version=version)
    def triple(x):
        return 3 * x

    assert [double(1), triple(1), double(1), triple(1)] == [2, 3, 2, 3]


def test_one_name_in_two_modules_does_not_share(cache):
    double, triple = multiplier(2), multiplier(3)
    triple.__module__ = "elsewhere"
    memoize = cache.memoize(model="m", version=1)
    assert [memoize(double)(1), memoize(triple)(1)] == [2, 3]


def test_closures_with_one_name_do_not_share(cache):
    memoize = cache.memoize(model="m")
    assert [memoize(multiplier(n))(1) for n in range(50)] == list(range(50))


def test_closures_share_when_they_have_a_version(cache):
    answers = [cache.memoize(version=v)(multiplier(n))(1) for n, v in [(2, 1), (3, "1"), (4, 2)]]
    assert answers == [2, 2, 4]


@pytest.mark.parametrize(("target", "answer"), [(("m",), 3), (("m", 7), 3), (("m", 8), 2)])
def test_invalidating_its_model_or_version_reaches_a_function(scaler, cache, target, answer):
    instance = scaler(model="m", version=7)(2)
    instance.scale(1)
    instance.factor = 3
    cache.invalidate(*target)
    assert instance.scale(1) == answer


def test_two_instances_do_not_share(scaler):
    cls = scaler()
    two, three = cls(2), cls(3)
    assert [two.scale(1), three.scale(1), two.scale(x=1), cls.scale(self=three, x=1)] == [2, 3] * 2
    assert (two.scale.cache_info().hits, cls.scale.cache_info().misses) == (2, 2)


@pytest.mark.parametrize("hash_method", [None, lambda self: 0], ids=["unhashable", "one hash"])
def test_instances_that_compare_equal_do_not_share(scaler, hash_method):
    cls = scaler(type("Equal", (), {"__eq__": lambda self, other: True, "__hash__": hash_method}))
    two, three = cls(2), cls(3)
    assert [two.scale(1), three.scale(1)] == [2, 3]


def test_instance_at_a_dead_instances_address_does_not_inherit_its_answers(scaler):
    cls = scaler()
    assert [cls(n).scale(1) for n in range(200)] == list(range(200))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_copied_instance_starts_afresh(scaler, duplicate):
    original = scaler()(2)
    original.scale(1)
    twin = duplicate(original)
    twin.factor = 3
    assert [twin.scale(1), original.scale(1)] == [3, 2]


def test_unpickled_instance_starts_afresh(scaler):
    original = scaler()(2)
    original.scale(1)
    twin = type(original)(None)
    vars(twin).update(pickle.loads(pickle.dumps(vars(original))), factor=3)
    assert twin.scale(1) == 3


def test_change_to_an_instance_goes_unseen_until_cache_clear(scaler):
    instance = scaler()(2)
    instance.scale(1)
    instance.factor = 3
    assert instance.scale(1) == 2
    instance.scale.cache_clear()
    assert instance.scale(1) == 3


def test_cache_does_not_keep_an_instance_alive(scaler):
    instance = scaler()(2)
    instance.scale(1)
    alive = weakref.ref(instance)
    del instance
    gc.collect()
    assert alive() is None


def test_instances_share_under_a_version(scaler):
    cls = scaler(version=1)
    assert [cls(2).scale(1), cls(3).scale(1)] == [2, 2]


def test_model_and_version_may_be_read_from_the_instance(scaler, cache):
    cls = scaler(model=lambda self: f"by{self.factor % 2}", version=lambda self: self.factor // 10)
    assert [cls(factor).scale(1) for factor in (2, 4, 3, 12)] == [2, 2, 3, 12]
    assert (cache.stats("by0").entries, cache.stats("by1").entries) == (2, 1)


def test_version_of_an_instance_is_read_at_each_call(scaler):
    instance = scaler(version=lambda self: self.factor)(2)
    instance.scale(1)
    instance.factor = 3
    assert instance.scale(1) == 3
    instance.scale.cache_clear()
    instance.scale(1)
    assert (instance.scale.cache_info().hits, instance.scale.cache_info().misses) == (0, 1)


def test_key_function_does_not_merge_instances(scaler):
    cls = scaler(key=lambda self, x: x)
    two, three = cls(2), cls(3)
    assert [two.scale(1), three.scale(1)] == [2, 3]


def test_bound_methods_of_two_instances_do_not_share(cache):
    class Model:
        def predict(self, x):
            return id(self) + x

    models = [Model(), Model()]
    assert [cache.memoize(model.predict)(0) for model in models] == list(map(id, models))


def test_frozen_dataclass_can_have_memoized_methods(cache, round_trip):
    @dataclasses.dataclass(frozen=True)
    class Offset:
        amount: int

        @cache.memoize
        def add(self, x):
            return x + self.amount

    one = Offset(1)
    assert [one.add(1), Offset(2).add(1)] == [2, 3]
    assert round_trip(one) == one


def test_instance_without_weak_references_needs_a_version(cache):
    class Slotted:
        __slots__ = ()

        @cache.memoize
        def anonymous(self):
            return 1

        @cache.memoize(version=1)
        def versioned(self):
            return 2

    assert Slotted().versioned() == 2
    with pytest.raises(TypeError, match="version="):
        Slotted().anonymous()


def test_class_and_static_methods(cache):
    class Parent:
        @classmethod
        @cache.memoize
        def name(cls):
            return cls.__name__

        @staticmethod
        @cache.memoize(version=1)
        def negate(x):
            return -x

    class Child(Parent):
        pass

    assert [Parent.name(), Child.name(), Child().name()] == ["Parent", "Child", "Child"]
    assert [Parent.negate(1), Parent().negate(2), Child.negate(1)] == [-1, -2, -1]
    assert cache.stats().hits == 2


def test_parameter_named_self_outside_a_class_is_an_argument(cache):
    @cache.memoize(version=1)
    def negate(self):
        return -self

    assert [negate(1), negate(2)] == [-1, -2]

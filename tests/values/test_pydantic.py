"""A pydantic model is all of its state, whatever its serialisers and validators would do."""

import functools
import itertools
from typing import Any, Generic, TypeVar

import numpy as np
import pydantic
import pydantic.v1
import pytest
from pydantic import BaseModel, Field, PrivateAttr

T = TypeVar("T")


class Query(BaseModel, extra="allow"):
    text: str = ""
    tenant: str = Field("", exclude=True)
    top_k: int = Field(10, alias="topK")
    token: pydantic.SecretStr | None = None
    anything: Any = None
    _user: str = PrivateAttr("")

    @pydantic.field_serializer("text")
    def _lower(self, text):
        return text.lower()


class SubQuery(Query):
    pass


class Old(pydantic.v1.BaseModel):
    tenant: str = pydantic.v1.Field("", exclude=True)
    _user: str = pydantic.v1.PrivateAttr("")


class Page(BaseModel, Generic[T]):
    item: T


class Parsed(BaseModel, frozen=True):
    url: pydantic.HttpUrl
    database: pydantic.PostgresDsn
    when: pydantic.AwareDatetime
    size: pydantic.ByteSize


def with_user(model, user):
    model._user = user
    return model


def state(model):
    names = ("__dict__", "model_fields_set", "model_extra", "__fields_set__", "_user")
    skipped = "__fields_set__" if isinstance(model, BaseModel) else None
    return type(model), repr(model), [getattr(model, n, None) for n in names if n != skipped]


MODELS = {
    "plain": Query(),
    "subclass": SubQuery(),
    "default that was given": Query(text=""),
    "lower case": Query(text="a"),
    "upper case": Query(text="A"),
    "tenant a": Query(tenant="a"),
    "tenant b": Query(tenant="b"),
    "alias": Query(topK=3),
    "secret a": Query(token="a"),
    "secret b": Query(token="b"),
    "list": Query(anything=[1]),
    "tuple": Query(anything=(1,)),
    "nested a": Query(anything=Query(tenant="a")),
    "nested b": Query(anything=Query(tenant="b")),
    "private": with_user(Query(), "a"),
    "extras": Query(a=1, b=2),
    "extras in another order": Query(b=2, a=1),
    "not validated": Query.model_construct(top_k="3"),
    "version 1": Old(),
    "version 1 default given": Old(tenant=""),
    "version 1 excluded": Old(tenant="a"),
    "version 1 private": with_user(Old(), "a"),
    "generic": Page(item=None),
    "generic of int": Page[int](item=1),
    "generic of any": Page[Any](item=1),
    "missing field": Page.model_construct(),
    "root": pydantic.RootModel[list[int]]([1]),
    **{
        f"offset {offset}": Parsed(
            url="https://example.com/a?b",
            database="postgres://a:1,b:2/db",
            when=f"2024-01-01T{hour}:00{offset}",
            size="1KiB",
        )
        for hour, offset in [(12, "Z"), (13, "+01:00")]
    },
}


def test_models_that_differ_quietly_have_their_own_keys(share_an_entry):
    for first, second in itertools.combinations(MODELS, 2):
        assert not share_an_entry(MODELS[first], MODELS[second]), (first, second)


@pytest.mark.parametrize("name", MODELS)
def test_model_comes_back_with_all_its_state(round_trip, share_an_entry, name):
    hit = round_trip(MODELS[name])
    assert state(hit) == state(MODELS[name])
    assert hit == MODELS[name]
    assert share_an_entry(hit, MODELS[name])


def test_tenant_never_gets_the_answer_of_another(cache):
    search = cache.memoize()(lambda query: Query(text=query.tenant, topK=query.top_k))
    for tenant in "abab":
        answer = search(Query(tenant=tenant, topK=3))
        assert (answer.text, answer.top_k) == (tenant, 3)
    assert cache.stats().hits == 2


def test_hit_runs_no_validator_and_keeps_arrays_and_cached_properties(round_trip):
    class Scaled(BaseModel, arbitrary_types_allowed=True):
        vector: np.ndarray

        @pydantic.field_validator("vector")
        def _double(cls, vector):
            return vector * 2

        @functools.cached_property
        def total(self):
            return self.vector.sum()

    model = Scaled(vector=np.ones(2))
    assert model.total == 4
    model.vector[0] = 0
    hit = round_trip(model)
    assert (hit.vector.tolist(), hit.total) == ([0, 2], 4)


def test_unsupported_state_is_refused_by_name(cache):
    with pytest.raises(TypeError, match=r"request\.anything: object is not"):
        cache.key(Query(anything=object()), model="m")
    with pytest.raises(TypeError, match=r'\["_user"\]: object is not'):
        cache.key(with_user(Query(), object()), model="m")

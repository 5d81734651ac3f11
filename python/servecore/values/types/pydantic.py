"""pydantic's models, in versions 1 and 2, and the types that it validates fields into.

A model is stored as its whole state: its `__dict__` and its slots. None of its validators,
serialisers or other methods is called.
"""

import contextlib
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any

from servecore.extras import package_of
from servecore.values.classes import attributes_of, native_base
from servecore.values.codec import (
    Children,
    Codec,
    UnsupportedValue,
    dereference,
    expect,
    qualified_name,
)

_MODELS = {"pydantic.main.BaseModel", "pydantic.v1.main.BaseModel"}
_URLS = (
    *("AnyUrl", "AnyHttpUrl", "HttpUrl", "AnyWebsocketUrl", "WebsocketUrl", "FileUrl", "FtpUrl"),
    *("AmqpDsn", "ClickHouseDsn", "CockroachDsn", "KafkaDsn", "MariaDBDsn", "MongoDsn"),
    *("MySQLDsn", "NatsDsn", "PostgresDsn", "RedisDsn", "SnowflakeDsn"),
)


def name_for(value: object) -> bytes | None:
    cls = type(value)
    name = f"{package_of(cls)}.{cls.__name__}"
    return name.encode() if name.encode() in CODECS and cls is _find(name) else None


def _find(name: str) -> Any:
    """Return the class for a name in `CODECS`."""
    package, _, attribute = name.partition(".")
    return getattr(sys.modules[package], attribute)


def codec_for_class(cls: Any) -> Codec | None:
    if _MODELS.isdisjoint(map(qualified_name, cls.__mro__)) or native_base(cls) is not object:
        return None
    fields = tuple(cls.model_fields if hasattr(cls, "__pydantic_fields_set__") else cls.__fields__)
    # pydantic holds Model[int] weakly. If it were collected, the next one would be another class.
    class_ref: Any = (lambda: cls) if cls.__name__.endswith("]") else weakref.ref(cls)
    slots = {name: depth for depth, name in _slots(cls)}

    def slot(cls: type, name: str) -> Any:
        # RootModel hides some slots, and getattr could run the model's code.
        return vars(cls.__mro__[slots[name]])[name]

    def split(model: Any) -> Children:
        others, filled = dict(vars(model)), {}
        order = None if tuple(others) == fields else list(others)
        values = [others.pop(name, None) for name in fields]
        for name in slots:
            with contextlib.suppress(AttributeError):
                filled[name] = slot(type(model), name).__get__(model)
        return *values, (order, others), filled

    def rebuild(children: Children) -> Any:
        state, filled = expect(children[-2:], tuple, dict)
        order, others = expect(state, object, dict)
        values = dict(zip(fields, children[:-2], strict=True)) | others
        model = object.__new__(dereference(class_ref))
        if order is not None:
            values = {name: values[name] for name in expect([order], list)[0]}
        object.__setattr__(model, "__dict__", values)
        for name, value in filled.items():
            slot(type(model), name).__set__(model, value)
        return model

    return Codec(split, rebuild, (*fields, "__dict__", "__slots__"), may_borrow=True)


def _slots(cls: type) -> list[tuple[int, str]]:
    """Return each slot's name, and the position in the MRO of its class. Bases come first."""
    return [
        (depth, name)
        for depth, base in reversed(list(enumerate(cls.__mro__)))
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType
    ]


def _by_attributes(name: str, *fields: str) -> Codec:
    def split(value: object) -> Children:
        found = attributes_of(value)
        if found.keys() != set(fields):
            raise UnsupportedValue(f"its attributes are {sorted(found)}, and not {list(fields)}.")
        return tuple([found[field] for field in fields])

    def rebuild(children: Children) -> Any:
        value = object.__new__(_find(name))
        for field, child in zip(fields, children, strict=True):
            setattr(value, field, child)
        return value

    return Codec(split, rebuild, fields)


def _by_text(name: str) -> Codec:
    """Return the codec for one of pydantic_core's URLs."""

    def rebuild(children: Children) -> Any:
        (text,) = expect(children, str)
        url = _find(name)(text)
        return url if str(url) == text else _find(name)(text, preserve_empty_path=True)

    def split(url: object) -> Children:
        if str(rebuild((str(url),))) != str(url):
            raise UnsupportedValue("its text would be read as another URL.")
        return (str(url),)

    return Codec(split, rebuild)


def _by_int(name: str, to_int: Callable[[Any], int]) -> Codec:
    return Codec(lambda value: (to_int(value),), lambda parts: _find(name)(*expect(parts, int)))


def _seconds(zone: Any) -> int:
    return int(zone.utcoffset(None).total_seconds())


_MAKERS: dict[str, tuple[Any, ...]] = {
    **{f"pydantic.{url}": (_by_attributes, "_url") for url in _URLS},
    "pydantic.Secret": (_by_attributes, "_secret_value"),
    "pydantic.SecretStr": (_by_attributes, "_secret_value"),
    "pydantic.SecretBytes": (_by_attributes, "_secret_value"),
    "pydantic.NameEmail": (_by_attributes, "name", "email"),
    "pydantic.ByteSize": (_by_int, int),
    "pydantic_core.TzInfo": (_by_int, _seconds),
    "pydantic_core.Url": (_by_text,),
    "pydantic_core.MultiHostUrl": (_by_text,),
}
CODECS: dict[bytes, Codec] = {
    name.encode(): make(name, *options) for name, (make, *options) in _MAKERS.items()
}

"""Codecs for users' classes.

Objects are rebuilt without calling `__init__`, because it may transform its arguments. A codec
holds its class by a weak reference, so that classes created at run time can be garbage collected.
"""

import copyreg
import dataclasses
import enum
import weakref
from collections import OrderedDict
from typing import Any

from servecore.values.codec import Children, Codec, UnsupportedValue, dereference, qualified_name
from servecore.values.enums import enum_codec

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE


def automatic_codec(cls: type) -> Codec | None:
    """Return the codec of an Enum, namedtuple, dataclass or OrderedDict. None needs registering."""
    if issubclass(cls, enum.Enum):
        return enum_codec(cls, with_names=True)
    if issubclass(cls, tuple) and hasattr(cls, "_fields") and hasattr(cls, "_make"):
        return _namedtuple_codec(cls)
    if dataclasses.is_dataclass(cls) and native_base(cls) is object:
        return _dataclass_codec(cls)
    return _attribute_codec(cls) if cls is OrderedDict else None


def default_codec(cls: type) -> Codec:
    """Return the codec for a class that was registered without `flatten` and `unflatten`."""
    if issubclass(cls, enum.Enum):
        return enum_codec(cls, with_names=False)
    if codec := automatic_codec(cls):
        return codec
    if native_base(cls) in (object, dict, OrderedDict):
        return _attribute_codec(cls)
    raise TypeError(
        f"{qualified_name(cls)} keeps state outside its attributes. "
        "Give register_node both flatten and unflatten."
    )


def native_base(cls: type) -> type | None:
    """Return a class's built-in base, or None if its instances also hold an extension's C state."""
    base = next(base for base in cls.__mro__ if not base.__flags__ & _HEAP_TYPE)
    # As pickle does, assume C state if an instance is larger than its base and slots account for.
    pointers = len(slot_names(cls)) + sum(
        getattr(cls, offset) > 0 and not getattr(base, offset)
        for offset in ("__dictoffset__", "__weakrefoffset__")
    )
    has_only_attributes = cls.__basicsize__ <= base.__basicsize__ + 8 * pointers
    return base if has_only_attributes else None


def slot_names(cls: type) -> list[str]:
    names: list[str] = copyreg._slotnames(cls)  # type: ignore[attr-defined]
    return names


def attributes_of(value: object) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", {}))
    found.pop("__orig_class__", None)  # left by typing.Generic
    for name in slot_names(type(value)):
        if hasattr(value, name):
            found[name] = getattr(value, name)
    return found


def _refuse_extras(value: object, fields: tuple[str, ...]) -> None:
    if extras := attributes_of(value).keys() - fields:
        raise UnsupportedValue(
            f"{qualified_name(type(value))} has the attribute {min(extras)!r}, which is not a "
            "field and would be lost. Make it a field, or use register_node."
        )


def _namedtuple_codec(cls: Any) -> Codec:
    class_ref, fields = weakref.ref(cls), tuple(cls._fields)

    def split(value: Any) -> Children:
        if hasattr(value, "__dict__"):
            _refuse_extras(value, ())
        return tuple(tuple.__iter__(value))

    def rebuild(children: Children) -> Any:
        if len(children) != len(fields):
            raise ValueError(f"expected {len(fields)} fields")
        return tuple.__new__(dereference(class_ref), children)

    return Codec(split, rebuild, fields, may_borrow=True, is_container=True)


def _dataclass_codec(cls: type) -> Codec:
    class_ref, fields = weakref.ref(cls), tuple(field.name for field in dataclasses.fields(cls))

    def split(value: object) -> Children:
        _refuse_extras(value, fields)
        try:
            return tuple([getattr(value, name) for name in fields])
        except AttributeError as error:
            raise UnsupportedValue(f"its field {error.name!r} is not set.") from None

    def rebuild(children: Children) -> object:
        value = object.__new__(dereference(class_ref))
        for name, child in zip(fields, children, strict=True):
            object.__setattr__(value, name, child)
        return value

    return Codec(split, rebuild, fields, may_borrow=True, is_container=True)


def _attribute_codec(cls: type) -> Codec:
    base: Any = native_base(cls)
    class_ref, slots = weakref.ref(cls), slot_names(cls)

    def split(value: object) -> Children:
        return {} if base is object else dict(base.items(value)), attributes_of(value)

    def rebuild(children: Children) -> object:
        items, attributes = children
        value = base.__new__(dereference(class_ref))
        for name, item in items.items():
            base.__setitem__(value, name, item)
        for name, attribute in attributes.items():
            if name in slots:
                object.__setattr__(value, name, attribute)
            else:
                vars(value)[name] = attribute
        return value

    return Codec(split, rebuild, may_borrow=True, is_container=True)

"""The codec for an Enum. A member comes back as the same object.

Its children are `(value, name)`, or `(value,)` for a class that was registered. A member that
cannot be found from a copy of its value has the children `(None, None, name)`.
"""

import enum
import weakref
from typing import Any

from servecore import _core
from servecore.values.codec import Children, Codec, UnsupportedValue, dereference, expect

# A Flag keeps every combination that it is ever asked for.
_MAX_FLAG_VALUES = 1 << 16
_MAX_FLAG_BITS = 1 << 10


def enum_codec(cls: type[enum.Enum], *, with_names: bool) -> Codec:
    """With names, a member is not mistaken for another after the class is renumbered."""
    class_ref = weakref.ref(cls)

    def split(member: enum.Enum) -> Children:
        if _is_found_by_value(member):
            return (member._value_, member._name_) if with_names else (member._value_,)
        if type(member).__members__.get(member._name_) is not member:
            raise UnsupportedValue(f"{member!r} is not a member of its class.")
        return None, None, member._name_

    def rebuild(children: Children) -> enum.Enum:
        cls: type[enum.Enum] = dereference(class_ref)
        if len(children) == 3:
            return cls.__members__[children[2]]
        value, *names = children
        if issubclass(cls, enum.Flag):
            known = cls._value2member_map_
            is_new = expect([value], int)[0] not in known
            if is_new and (len(known) > _MAX_FLAG_VALUES or value.bit_length() > _MAX_FLAG_BITS):
                raise ValueError(f"{cls.__name__} has too many combinations, or too many bits")
        member = cls(value)
        if names and names != [member._name_]:
            raise ValueError(f"{member!r} had another name when it was stored")
        return member

    return Codec(split, rebuild)


def _is_found_by_value(member: enum.Enum) -> bool:
    value: Any = member._value_
    try:
        if type(value) not in (int, str):
            value = _core.decode(_core.encode(value))
        return type(member)(value) is member
    except Exception:  # the value is unsupported, or does not compare equal to its copy
        return False

"""`Codec`: how the instances of one class are split into child values and rebuilt from them."""

import dataclasses
import weakref
from collections.abc import Callable
from typing import Any

Children = tuple[Any, ...]


class UnsupportedValue(Exception):
    """The value could not be restored exactly, so it cannot be cached. The message says why."""


@dataclasses.dataclass(frozen=True, slots=True)
class Codec:
    split: Callable[[Any], Children]
    rebuild: Callable[[Children], Any]
    fields: tuple[str, ...] = ()  # the children's names, if they have any
    may_borrow: bool = False  # `rebuild` only stores its children, so they may be read-only views
    # Its children are contents that the user put there, and not a representation of one value. So
    # they may be split into rows, or averaged as weights.
    is_container: bool = False
    # Used in place of `split` in a request, whose children are only hashed and never rebuilt.
    split_key: Callable[[Any], Children] | None = None


def expect(children: Any, *classes: type) -> Children:
    """Return a tuple of untrusted values, having checked that they are of exactly these classes.

    `object` accepts any value. Without this check, a few bytes could pass a huge `range` as a list,
    or an `int` as the contents of a `bytearray`.
    """
    for child, cls in zip(children, classes, strict=True):
        if type(child) is not cls and cls is not object:
            raise ValueError(f"expected {cls.__name__}, and found {type(child).__name__}")
    return tuple(children)


def dereference(class_ref: "weakref.ref[Any]") -> Any:
    if (cls := class_ref()) is None:
        raise LookupError("the class no longer exists")
    return cls


def qualified_name(cls: type) -> str:
    module = getattr(cls, "__module__", "builtins")  # a method of a built-in type has none
    module = "__main__" if module == "__mp_main__" else module
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"

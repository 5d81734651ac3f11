"""`Codec`: how the instances of one class are split into child values and rebuilt from them."""

import dataclasses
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


def qualified_name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"

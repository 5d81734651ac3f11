"""How one class is taken apart into trees, and put together again."""

import dataclasses
from collections.abc import Callable
from typing import Any

Children = tuple[Any, ...]


class Refused(Exception):
    """The value could not come back as it is. The message says why."""


@dataclasses.dataclass(frozen=True, slots=True)
class Codec:
    split: Callable[[Any], Children]
    rebuild: Callable[[Children], Any]
    fields: tuple[str, ...] = ()  # the children's names, if they have any
    may_borrow: bool = False  # `rebuild` only stores its children, so they may be read-only views


def qualified_name(cls: type) -> str:
    module = "__main__" if cls.__module__ == "__mp_main__" else cls.__module__
    return cls.__qualname__ if module == "builtins" else f"{module}.{cls.__qualname__}"

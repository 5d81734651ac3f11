"""What `wrap` needs to know about a library's models."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any, ClassVar

from servecore.extras import imported, package_of

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


class Uncached(TypeError):
    """This call must go straight to the model. The message says why."""


@dataclasses.dataclass(frozen=True, slots=True)
class Plan:
    """One call, as a batch whose rows do not depend on each other."""

    rows: Any
    run: Callable[[Any], Any]  # runs the model on some of the rows
    key: Kwargs  # all else that the answers depend on, apart from the model
    finish: Callable[[Any], Any] = lambda output: output  # gives the result its usual form


class Adapter:
    cached: ClassVar[Collection[str]]  # the methods that `plan` knows
    # Methods that only call cached ones. They run with the proxy as `self`, unless overridden.
    delegating: ClassVar[Collection[str]] = ()
    package: ClassVar[str]

    def __init__(self, model: Any) -> None:
        self.model = model

    @staticmethod
    def accepts(model: Any) -> bool:
        raise NotImplementedError

    def plan(self, method: str, args: Args, kwargs: Kwargs) -> Plan:
        """Return how to cache this call, or raise `Uncached`."""
        raise NotImplementedError

    def contents(self) -> Kwargs:
        """Return the objects whose contents identify the model. Every call asks again."""
        return {"model": self.model}

    def is_original(self, method: str) -> bool:
        """Whether this method is the library's own, and not a subclass's."""
        owner = next((cls for cls in type(self.model).__mro__ if method in vars(cls)), object)
        return package_of(owner) == self.package


def derives_from(value: object, package: str, name: str) -> bool:
    return any(cls.__name__ == name and package_of(cls) == package for cls in type(value).__mro__)


def bind(
    args: Args, kwargs: Kwargs, positional: tuple[str, ...], keywords: Collection[str] = ()
) -> tuple[Any, Kwargs]:
    """Return a call's first argument, and its others by name. They must all be known."""
    options = dict(zip(positional, args, strict=False)) | kwargs
    if len(options) != len(args) + len(kwargs):
        raise Uncached("its positional arguments are not known")
    for name in options:
        if name not in positional and name not in keywords:
            raise Uncached(f"the effect of {name}= is not known")
    if positional[0] not in options:
        raise Uncached(f"it has no argument {positional[0]}")
    return options.pop(positional[0]), options


def autocast_state(device: Any) -> str | None:
    """Return the dtype of the `torch.autocast` block that the caller is in, if any."""
    torch = imported("torch")
    enabled = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(
        device.type
    )
    return str(torch.get_autocast_dtype(device.type)) if enabled else None

"""The types of the decorators and of their wrappers, for type checkers."""

from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from servecore.cache.stats import CacheInfo

Params = ParamSpec("Params")
Rest = ParamSpec("Rest")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)
First = TypeVar("First")


class BoundMemoized(Protocol[Params, Result_co]):
    """A memoized function that does not bind to an instance, or is already bound to one."""

    __name__: str

    @property
    def __wrapped__(self) -> Callable[..., Result_co]: ...
    def __call__(self, *args: Params.args, **kwargs: Params.kwargs) -> Result_co: ...
    def cache_info(self) -> CacheInfo: ...
    def cache_clear(self) -> None: ...


class Memoized(BoundMemoized[Params, Result_co], Protocol[Params, Result_co]):
    """A memoized function.

    A type checker does not tell `__get__` about @classmethod or @staticmethod. So the overloads go
    by the first parameter: one that takes the class, one that takes the instance, or neither.
    """

    @overload
    def __get__(
        self: "Memoized[Concatenate[type[First], Rest], Result]",
        instance: First | None,
        owner: type[First],
        /,
    ) -> BoundMemoized[Rest, Result]: ...
    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(
        self: "Memoized[Concatenate[First, Rest], Result]", instance: First, owner: type[Any], /
    ) -> BoundMemoized[Rest, Result]: ...
    @overload
    def __get__(self, instance: object, owner: type[Any], /) -> Self: ...


class Decorator(Protocol):
    def __call__(self, function: Callable[Params, Result], /) -> Memoized[Params, Result]: ...

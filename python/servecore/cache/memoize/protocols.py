"""The types of the decorators and of their wrappers, for type checkers.

A type checker does not tell `__get__` about @classmethod or @staticmethod. So whether a wrapper
binds is decided as it is at run time, by whether the first parameter is named `self` or `cls`.
"""

from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, Self, TypeVar, overload

from servecore.cache.stats import CacheInfo

Params = ParamSpec("Params")
Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Method(Protocol[Params, Result_co]):
    def __call__(_, /, self: Any, *args: Params.args, **kwargs: Params.kwargs) -> Result_co: ...


class ClassMethod(Protocol[Params, Result_co]):
    def __call__(
        self, /, cls: type[Any], *args: Params.args, **kwargs: Params.kwargs
    ) -> Result_co: ...


class _Wrapper(Protocol[Result_co]):
    __name__: str

    @property
    def __wrapped__(self) -> Callable[..., Result_co]: ...
    def cache_info(self) -> CacheInfo: ...
    def cache_clear(self) -> None: ...


class Memoized(_Wrapper[Result_co], Protocol[Params, Result_co]):
    """A memoized function, or a memoized method that is bound."""

    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Result_co: ...


class MemoizedMethod(_Wrapper[Result_co], Protocol[Params, Result_co]):
    """A function that takes only *args and **kwargs gets this type too, so `self` is optional."""

    @overload
    def __call__(_, /, self: Any, *args: Params.args, **kwargs: Params.kwargs) -> Result_co: ...
    @overload
    def __call__(self, /, *args: Params.args, **kwargs: Params.kwargs) -> Result_co: ...
    @overload
    def __get__(self, instance: None, owner: type[Any], /) -> Self: ...
    @overload
    def __get__(self, instance: object, owner: type[Any], /) -> Memoized[Params, Result_co]: ...


class Decorator(Protocol):
    @overload
    def __call__(self, function: Method[Params, Result], /) -> MemoizedMethod[Params, Result]: ...
    @overload
    def __call__(self, function: ClassMethod[Params, Result], /) -> Memoized[Params, Result]: ...
    @overload
    def __call__(self, function: Callable[Params, Result], /) -> Memoized[Params, Result]: ...

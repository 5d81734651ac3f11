"""What the two decorators share: a function's place in a cache, and its wrapper's outside."""

import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from servecore import _core
from servecore.cache.memoize.call_spec import CallSpec
from servecore.cache.stats import CacheInfo

Result = TypeVar("Result")
Result_co = TypeVar("Result_co", covariant=True)


class Memoized(Protocol[Result_co]):
    """A memoized function."""

    __name__: str

    @property
    def __wrapped__(self) -> Callable[..., Result_co]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Result_co: ...
    def cache_info(self) -> CacheInfo: ...
    def cache_clear(self) -> None: ...


class Decorator(Protocol):
    def __call__(self, function: Callable[..., Result], /) -> Memoized[Result]: ...


class Site(_core.CallSite):
    """One decorated function's place in a cache. A copy gets a new token, if it has one."""

    def __init__(self, cache: _core.CacheBase, spec: CallSpec) -> None:
        self.cache = cache
        self.spec = spec.identified()
        self.audits = self.mismatches = 0
        super().__init__(cache, self.spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cache, self.spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Site":
        """Follow the cache if it was copied too. A hidden copy of it could never be invalidated."""
        return Site(memo.get(id(self.cache), self.cache), self.spec)

    def cache_info(self) -> CacheInfo:
        """Return this function's counts in this process."""
        hits, misses = self.counts()
        return CacheInfo(hits=hits, misses=misses, audits=self.audits, mismatches=self.mismatches)

    def cache_clear(self) -> None:
        """Remove this function's answers, for every instance, and reset `cache_info`."""
        model = None if callable(self.spec.model) else self.spec.model
        self.cache._invalidate(self.cache._store.function_id(self.spec.identity), model)
        self.reset_counts()
        self.audits = self.mismatches = 0


_ALREADY_BOUND = (types.MethodType, functools.partial)

Wrap = Callable[[Site, Callable[..., Any]], Callable[..., Any]]


def decorate(site: Site, function: Callable[..., Any], wrap: Wrap) -> Any:
    """Return `wrap(site, function)`, made to look like `function` and to survive pickling."""
    wrapper: Any = wrap(site, function)
    # Under an @, the wrapper takes the function's name, and pickle will find it by that name.
    if not inspect.isfunction(function) or _is_found_by_name(function):
        wrapper = _Nameless(wrapper)
        wrapper._recipe = site, function, wrap
    # A callable object's __dict__ is its state, which the wrapper has no use for.
    updated = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
    functools.update_wrapper(wrapper, function, updated=updated)
    wrapper.cache_info = site.cache_info
    wrapper.cache_clear = site.cache_clear
    return wrapper


class _Nameless(functools.partial[Any]):
    """A wrapper that pickles by being made again. `inspect` sees through a partial."""

    _recipe: tuple[Site, Callable[..., Any], Wrap]
    __qualname__: str

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self._recipe[1]
        binds = hasattr(type(function), "__get__") and not isinstance(function, _ALREADY_BOUND)
        return types.MethodType(self, instance) if binds and instance is not None else self

    def __reduce__(self) -> Any:
        if not _is_found_by_name(self):
            return decorate, self._recipe
        site, function, wrap = self._recipe
        if self.__module__ == "__main__" and inspect.isfunction(function):
            return decorate, (site, self._original, wrap)  # a worker may have another __main__
        return self.__qualname__

    @functools.cached_property
    def _original(self) -> types.FunctionType:
        """The function whose name we took, under one by which pickle can find it."""
        function: Any = self._recipe[1]
        twin = types.FunctionType(
            function.__code__,
            function.__globals__,
            None,
            function.__defaults__,
            function.__closure__,
        )
        twin.__kwdefaults__ = function.__kwdefaults__
        twin.__module__, twin.__qualname__ = self.__module__, f"{self.__qualname__}._original"
        return twin


def _is_found_by_name(function: Any) -> bool:
    try:
        found: Any = sys.modules[function.__module__]
        return functools.reduce(getattr, function.__qualname__.split("."), found) is function
    except (AttributeError, KeyError):
        return False

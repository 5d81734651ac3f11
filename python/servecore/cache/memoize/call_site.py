"""What both decorators share: a function's call site, and the public face of its wrapper."""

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


class CallSite(_core.CallSite):
    """Makes the keys for one decorated function, looks them up, and counts its hits and misses.

    If the function has no `version`, a copy of its call site gets a new identity, and so shares no
    entries with the original.
    """

    def __init__(self, cache: _core.CacheBase, spec: CallSpec) -> None:
        self.cache = cache
        self.spec = spec.with_identity()
        self.audits = self.mismatches = 0
        super().__init__(cache, self.spec)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.cache, self.spec)

    def __deepcopy__(self, memo: dict[int, Any]) -> "CallSite":
        """Use the cache's copy if the same deepcopy made one, and otherwise the original cache.

        Copying the cache here would make one that the user cannot reach, and so cannot invalidate.
        """
        return CallSite(memo.get(id(self.cache), self.cache), self.spec)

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

Wrap = Callable[[CallSite, Callable[..., Any]], Callable[..., Any]]


def decorate(site: CallSite, function: Callable[..., Any], wrap: Wrap) -> Any:
    """Return `wrap(site, function)`, made to look like `function` and to survive pickling."""
    wrapper: Any = wrap(site, function)
    # With the @ syntax, the wrapper is about to take the function's name, so pickle will find it
    # by that name. In every other case the wrapper must say how to pickle it.
    if not inspect.isfunction(function) or _is_found_by_name(function):
        wrapper = _PicklableWrapper(wrapper)
        wrapper._decorate_args = site, function, wrap
    # The __dict__ of a callable object is that object's state, and is not copied to the wrapper.
    updated = functools.WRAPPER_UPDATES if inspect.isfunction(function) else ()
    functools.update_wrapper(wrapper, function, updated=updated)
    wrapper.cache_info = site.cache_info
    wrapper.cache_clear = site.cache_clear
    return wrapper


class _PicklableWrapper(functools.partial[Any]):
    """A wrapper that is unpickled by decorating its function again.

    It is a `functools.partial` because `inspect` looks through those, to see an async function.
    """

    _decorate_args: tuple[CallSite, Callable[..., Any], Wrap]
    __qualname__: str

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        function = self._decorate_args[1]
        binds = hasattr(type(function), "__get__") and not isinstance(function, _ALREADY_BOUND)
        return types.MethodType(self, instance) if binds and instance is not None else self

    def __reduce__(self) -> Any:
        if not _is_found_by_name(self):
            return decorate, self._decorate_args
        site, function, wrap = self._decorate_args
        if self.__module__ == "__main__" and inspect.isfunction(function):
            return decorate, (site, self._original, wrap)  # a worker's __main__ may differ
        return self.__qualname__

    @functools.cached_property
    def _original(self) -> types.FunctionType:
        """A copy of the undecorated function, which pickle can find as `<name>._original`.

        The function's own name leads to this wrapper, after `f = cache.memoize(f)`.
        """
        function: Any = self._decorate_args[1]
        renamed = types.FunctionType(
            function.__code__,
            function.__globals__,
            None,
            function.__defaults__,
            function.__closure__,
        )
        renamed.__kwdefaults__ = function.__kwdefaults__
        renamed.__module__, renamed.__qualname__ = self.__module__, f"{self.__qualname__}._original"
        return renamed


def _is_found_by_name(function: Any) -> bool:
    """Whether the function's module and qualified name lead to it, as pickle requires."""
    try:
        found: Any = sys.modules[function.__module__]
        return functools.reduce(getattr, function.__qualname__.split("."), found) is function
    except (AttributeError, KeyError):
        return False

"""What both decorators share: a function's call site, and the public face of its wrapper."""

import dataclasses
import functools
import inspect
import types
import weakref
from collections.abc import Callable
from typing import Any

from servecore import _core
from servecore.cache.fingerprint.code import is_found_by_name
from servecore.cache.fingerprint.dependencies import Dependencies
from servecore.cache.memoize.call_spec import CallSpec
from servecore.cache.memoize.identity import class_token
from servecore.cache.stats import CacheInfo


class CallSite(_core.CallSite):
    """Makes the keys for one decorated function, looks them up, and counts its hits and misses.

    If the function has neither `version` nor `depends_on`, a copy of its call site gets a new
    identity, and so shares no entries with the original.
    """

    def __init__(self, cache: _core.CacheBase, spec: CallSpec) -> None:
        self.cache = cache
        self.spec = spec = spec.with_identity()
        self.dependencies = None
        if spec.depends_on is not None:
            vouched = spec.version is not None
            self.dependencies = Dependencies(
                spec.name, spec.depends_on, key=spec.key, vouched=vouched
            )
            token = self.dependencies.token
            if spec.instance_token is not None:  # a method whose first parameter is `cls`
                token = functools.partial(_class_token, self.spec, token)
            spec = dataclasses.replace(spec, instance_token=token)
        self.audits, self.mismatches = _core.Counter(), _core.Counter()
        self.wrappers: weakref.WeakSet[Any] = weakref.WeakSet()
        super().__init__(cache, spec)

    def __reduce__(self) -> tuple[Any, ...]:
        function = getattr(self.dependencies, "function", None)
        return type(self), (self.cache, self.spec), None if function is None else (function,)

    def __setstate__(self, state: tuple[Callable[..., Any]]) -> None:
        self.set_function(*state)

    def set_function(self, function: Callable[..., Any]) -> None:
        if self.dependencies is not None:
            self.dependencies.function = function

    def __deepcopy__(self, memo: dict[int, Any]) -> "CallSite":
        """Use the cache's copy if the same deepcopy made one, and otherwise the original cache.

        Copying the cache here would make one that the user cannot reach, and so cannot invalidate.
        The same goes for each dependency.
        """
        spec = self.spec
        if isinstance(spec.depends_on, tuple):
            copies = tuple(memo.get(id(each), each) for each in spec.depends_on)
            spec = dataclasses.replace(spec, depends_on=copies)
        return CallSite(memo.get(id(self.cache), self.cache), spec)

    def on_second_thread(self) -> None:
        """Without a GIL, keep threads from contending for the counts of what each call loads."""
        for wrapper in self.wrappers:
            cells = getattr(wrapper, "__closure__", None) or ()
            for each in (wrapper, *cells, *(cell.cell_contents for cell in cells)):
                _core.defer_refcount(each)

    def cache_info(self) -> CacheInfo:
        """Return this function's counts in this process."""
        hits, misses = self.counts()
        audits, mismatches = self.audits.value, self.mismatches.value
        return CacheInfo(hits=hits, misses=misses, audits=audits, mismatches=mismatches)

    def cache_clear(self) -> None:
        """Remove this function's answers, for every instance, and reset `cache_info`."""
        self.cache._invalidate(self.cache._store.function_id(self.spec.identity))
        if self.dependencies is not None:
            self.dependencies.forget()
        self.reset_counts()
        self.audits, self.mismatches = _core.Counter(), _core.Counter()


def _class_token(spec: CallSpec, token: Callable[[object], bytes], cls: object) -> bytes:
    return token(spec.as_instance(cls)) + class_token(cls, versioned=True)


_ALREADY_BOUND = (types.MethodType, functools.partial)

Wrap = Callable[[CallSite, Callable[..., Any]], Callable[..., Any]]


def decorate(site: CallSite, function: Callable[..., Any], wrap: Wrap) -> Any:
    """Return `wrap(site, function)`, made to look like `function` and to survive pickling."""
    site.set_function(function)
    wrapper: Any = wrap(site, function)
    site.wrappers.add(wrapper)
    # With the @ syntax, the wrapper is about to take the function's name, so pickle will find it
    # by that name. In every other case the wrapper must say how to pickle it.
    if not inspect.isfunction(function) or is_found_by_name(function):
        wrapper = _PicklableWrapper(wrapper)
        site.wrappers.add(wrapper)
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
        site, function, wrap = self._decorate_args
        site = CallSite(site.cache, site.spec)  # without the function, which `decorate` sets
        if not is_found_by_name(self):
            return decorate, (site, function, wrap)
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

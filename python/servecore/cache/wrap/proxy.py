"""The object that `Cache.wrap` returns."""

import copy
import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from servecore.cache.wrap.cached_model import CachedModel, WrapOptions

# Python looks these up on the class, so a proxy's class has exactly those that its model's has.
_SPECIAL = (
    *("__call__", "__len__", "__iter__", "__reversed__", "__contains__", "__bool__"),
    *("__getitem__", "__setitem__", "__delitem__", "__enter__", "__exit__"),
)
# These methods are taken to change the model. So is any that returns the model, except `eval`.
_CHANGING = ("fit", "partial_fit", "old_fit", "load", "set_", "add_", "__setitem", "__delitem")


def wrap(cache: Any, model: Any, options: WrapOptions) -> Any:
    model = _unwrap(model)
    cached = CachedModel(cache, model, options)
    cls: type = type(model)
    proxy = object.__new__(_proxy_class(cls))
    object.__setattr__(proxy, "_cached_model", cached)
    return proxy


def _unwrap(value: Any) -> Any:
    return value.__wrapped__ if issubclass(type(value), Proxy) else value


class Proxy:
    """Forwards everything to its model, including `__dict__` and `__class__`."""

    __slots__ = ("__weakref__", "_cached_model")
    _cached_model: CachedModel

    @property
    def __wrapped__(self) -> Any:
        return self._cached_model.model

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        model = self.__wrapped__
        value = getattr(model, name)
        if type(value) is MethodType and value.__self__ is model:
            return MethodType(_method(name, value.__func__), self)
        return value

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.__wrapped__, name, value)
        self._cached_model.note_change()

    def __delattr__(self, name: str) -> None:
        delattr(self.__wrapped__, name)
        self._cached_model.note_change()

    def __dir__(self) -> list[str]:
        return dir(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)

    def __str__(self) -> str:
        return str(self.__wrapped__)

    def __eq__(self, other: object) -> Any:
        return self.__wrapped__ == _unwrap(other)

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> tuple[Any, ...]:
        cached = self._cached_model
        return wrap, (cached.cache, cached.model, cached.options)

    def __copy__(self) -> Any:
        cached = self._cached_model
        return wrap(cached.cache, copy.copy(cached.model), cached.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """Keep the cache, unless the same deepcopy has copied it."""
        cached = self._cached_model
        cache = memo.get(id(cached.cache), cached.cache)
        return wrap(cache, copy.deepcopy(cached.model, memo), cached.options)


def _clone(self: Proxy) -> Any:
    cached = self._cached_model
    return wrap(cached.cache, cached.model.__sklearn_clone__(), cached.options.revised())


@functools.lru_cache(maxsize=256)
def _proxy_class(cls: type) -> type[Proxy]:
    defined = {name for base in cls.__mro__ for name in vars(base)}
    members: dict[str, Any] = {n: _method(n, getattr(cls, n)) for n in _SPECIAL if n in defined}
    if "__sklearn_clone__" in defined:
        members["__sklearn_clone__"] = _clone
    return type(cls.__name__, (Proxy,), members | {"__slots__": (), "__doc__": cls.__doc__})


@functools.lru_cache(maxsize=4096)
def _method(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
    """Return a proxy's method. It has the signature of `original`, and is pickled by `name`."""
    changes = name.startswith(_CHANGING)

    def method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        cached = self._cached_model
        if name in cached.adapter.delegating and cached.adapter.is_original(name):
            return original(self, *args, **kwargs)
        if name in cached.adapter.cached:
            call = cached.call_async if inspect.iscoroutinefunction(original) else cached.call
            return call(name, args, kwargs)
        if changes:  # before as well, for the calls that run meanwhile
            cached.note_change()
        result = None
        try:
            result = getattr(cached.model, name)(*args, **kwargs)
        finally:
            if changes or (result is cached.model and name != "eval"):
                cached.note_change(in_place=changes)
        return self if result is cached.model else result

    async def async_method(self: Proxy, /, *args: Any, **kwargs: Any) -> Any:
        return await method(self, *args, **kwargs)

    chosen = async_method if inspect.iscoroutinefunction(original) else method
    functools.update_wrapper(chosen, original)
    chosen.__name__ = name
    return chosen

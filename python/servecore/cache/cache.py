"""The public face of the response cache."""

import operator
import os
import sys
from collections.abc import Callable, Iterable
from typing import Any, Self, TypeVar, overload

import servecore.values  # noqa: F401  (installs the codec's hooks)
from servecore import _core
from servecore.cache.memoize import Memoized, Site, memoize
from servecore.cache.signature import Model, Version, describe
from servecore.cache.size import parse_size
from servecore.cache.stats import Stats, stats_from

Result = TypeVar("Result")
Decorator = Callable[[Callable[..., Result]], Memoized[Result]]


def new_secret() -> bytes:
    return os.urandom(_core.SECRET_BYTES)


class Cache(_core.CacheBase):
    """An LRU cache of model responses, in one buffer of `size` bytes. Safe from any thread.

    `size` is an int of bytes, or a string such as "512MB" or "2GiB". `ttl` is the seconds for
    which an entry lasts, unless it is given its own. With `exact=True`, requests of every size are
    stored and compared byte for byte, and not only those of up to 1 KiB.
    """

    def __init__(self, size: int | str, *, ttl: float | None = None, exact: bool = False) -> None:
        self._size, self._ttl, self._exact = parse_size(size), ttl, bool(exact)
        self._open(_core.Store(self._size, new_secret()), ttl, self._exact)

    def evict(self, count: int = 1) -> int:
        """Remove up to `count` of the least recently used entries, and return how many went."""
        if operator.index(count) < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        return self._store.evict(min(count, sys.maxsize))

    def invalidate(self, model: str, version: str | int | None = None) -> None:
        """Remove a model's answers, or one version's. Keys made before this are dead as well."""
        self._store.invalidate(model, version)

    def clear(self) -> None:
        """Invalidate every model. The counters carry on."""
        self._store.clear()

    def stats(self, model: str | None = None) -> Stats:
        """Return the counters of the whole cache, or of one model."""
        return stats_from(self._store.counters(model))

    @overload
    def memoize(self, function: Callable[..., Result], /) -> Memoized[Result]: ...
    @overload
    def memoize(
        self,
        *,
        model: Model | None = None,
        version: Version | None = None,
        ttl: float | None = None,
        ignore: str | Iterable[str] = (),
        key: Callable[..., Any] | None = None,
        copy: bool = True,
    ) -> Decorator[Result]: ...
    def memoize(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        model: Model | None = None,
        version: Version | None = None,
        ttl: float | None = None,
        ignore: str | Iterable[str] = (),
        key: Callable[..., Any] | None = None,
        copy: bool = True,
    ) -> Any:
        """Decorate a function or method, so that equal arguments get the stored answer.

        Without `version`, each function and each instance has answers of its own. With it, you
        vouch that the function's name, `model` and `version` identify the weights, and `self` is
        left out; on a method, either may be a function of `self`. A change to `self` goes unseen
        either way. `ignore` names arguments that do not affect the answer. `key` takes the
        function's arguments and returns the tree to hash in their place.
        """
        self._check_options(model, version, ttl)
        ignore = ignore if isinstance(ignore, str) else tuple(ignore)

        def decorate(function: Callable[..., Any]) -> Any:
            spec = describe(
                function, model=model, version=version, ignore=ignore, key=key, copy=copy
            )
            return memoize(Site(self, spec), function, ttl)

        return decorate if function is None else decorate(function)

    def _check_options(self, model: Model | None, version: Version | None, ttl: object) -> None:
        """Raise at decoration what would otherwise be raised at the first call."""
        _core.check_ttl(ttl)
        _core.check_names(
            "" if model is None or callable(model) else model,
            None if callable(version) else version,
        )

    def __len__(self) -> int:
        return self._store.counters(None)["entries"]

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Cache({self._size}, ttl={self._ttl}, exact={self._exact})"

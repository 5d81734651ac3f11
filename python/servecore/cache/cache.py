"""`Cache`, which ties together the native store, memoization, sharing and the tiers."""

import contextlib
import copyreg
import operator
import os
import re
import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self, TypeVar, overload

import servecore.values  # noqa: F401  (installs the codec's hooks)
from servecore import _core
from servecore._core import Key
from servecore.batching.settings import Batching
from servecore.cache.fingerprint.dependencies import DependsOn, check_depends_on
from servecore.cache.memoize.audit import Audit
from servecore.cache.memoize.call_site import CallSite, decorate
from servecore.cache.memoize.call_spec import Model, Version, describe
from servecore.cache.memoize.protocols import (
    ClassMethod,
    Decorator,
    Memoized,
    MemoizedMethod,
    Method,
    Params,
)
from servecore.cache.memoize.rows.spec import split_spec
from servecore.cache.memoize.rows.wrappers import RowOptions, wrap_rows
from servecore.cache.memoize.wrappers import wrap_whole
from servecore.cache.shared import segment
from servecore.cache.singleflight.claims import Claims
from servecore.cache.singleflight.compute import async_compute_once, compute_once
from servecore.cache.size import parse_size
from servecore.cache.stats import DiskStats, RemoteStats, Stats, stats_from
from servecore.cache.tiers.chain import Tiers
from servecore.cache.tiers.disk.settings import Disk
from servecore.cache.tiers.redis.settings import Redis, fleet_id
from servecore.cache.tiers.sealing import check_secret, hash_secret
from servecore.cache.trace.recorder import record
from servecore.cache.trace.sampler import DEFAULT_MAX_SIZE
from servecore.cache.wrap.cached_model import WrapOptions
from servecore.cache.wrap.proxy import wrap

Result = TypeVar("Result")
Wrapped = TypeVar("Wrapped")


def new_secret() -> bytes:
    return os.urandom(_core.SECRET_BYTES)


def _parse_device(device: object) -> int:
    if match := re.fullmatch(r"cuda(?::([0-9]{1,4}))?", str(device)):
        return int(match[1] or 0)
    raise ValueError(f'device must be a GPU such as "cuda:0", or None for the host; got {device!r}')


class Cache(_core.CacheBase):
    """A cache of model responses, in one buffer of `size` bytes. It is thread-safe.

    `policy` chooses what to evict: "lru" the least recently used entry, and "learned" the one that
    is expected to save the least compute for each byte.

    `size` is a number of bytes, or a string such as "512MB" or "2GiB". `ttl` is the default
    lifetime of an entry, in seconds. Requests of up to 1 KiB are stored and compared byte for byte;
    `exact=True` extends that to requests of every size. With a `device` such as "cuda:0", the
    buffer is on that GPU, and cached device tensors stay there.

    `shared` names a cache that all of this user's processes on the host can open. A process waits
    up to `flight_timeout` seconds for another process that is computing the same response.

    `disk` keeps the entries in a folder too, where they outlive the process and the boot.

    `remote` puts Redis or Valkey behind the cache. Hosts with the same `secret` share its entries.
    """

    # A __dict__ would slow each method call.
    __slots__ = (
        "__weakref__",
        "_device",
        "_disk",
        "_exact",
        "_flight_timeout",
        "_policy",
        "_redis",
        "_secret",
        "_shared",
        "_size",
        "_ttl",
    )

    def __init__(
        self,
        size: int | str,
        *,
        policy: str = "lru",
        ttl: float | None = None,
        exact: bool = False,
        shared: str | None = None,
        device: object = None,
        disk: Disk | None = None,
        remote: Redis | None = None,
        secret: bytes | str | None = None,
        flight_timeout: float = 30,
    ) -> None:
        self._size, self._ttl, self._exact = parse_size(size), ttl, bool(exact)
        self._device = None if device is None else _parse_device(device)
        self._shared, self._flight_timeout = shared, flight_timeout
        self._redis, self._secret = remote, None if secret is None else check_secret(secret)
        self._policy, self._disk = policy, disk
        if policy not in _core.POLICIES:
            raise ValueError(
                f"policy must be {' or '.join(map(repr, _core.POLICIES))}, not {policy!r}"
            )
        if device is not None and (shared, disk, remote) != (None, None, None):
            raise ValueError(
                "device= cannot be combined with shared=, disk= or remote=: GPU memory is private"
            )
        if not isinstance(disk, Disk | None):
            raise TypeError(
                'disk must be a servecore.Disk, as in Disk(path, size="10GiB"), not '
                f"{type(disk).__name__}"
            )
        if not isinstance(remote, Redis | None):
            raise TypeError(f"remote must be a servecore.Redis, not {type(remote).__name__}")
        if remote is not None and secret is None:
            raise ValueError(
                "remote= needs secret=, 16 or more random bytes that are the same on every host, "
                "since they all derive their keys from it"
            )
        if not flight_timeout >= 0:
            raise ValueError(f"flight_timeout must be 0 seconds or more, not {flight_timeout}")
        _core.check_ttl(ttl)
        self._open_store()

    def _open_store(self) -> None:
        disk, redis, secret = self._disk, self._redis, self._secret
        make_secret, fleet, invalidations_offset = new_secret, None, None
        if redis and secret:
            make_secret, fleet = partial(hash_secret, secret), fleet_id(redis, secret)
        if disk:
            from servecore.cache.tiers.disk.folder import Folder  # it registers a fork handler

            (folder := Folder(disk.path)).check()
            if fleet is None:
                make_secret = partial(folder.secret_or, new_secret())
        if self._shared is None:
            store = _core.Store(self._size, make_secret(), self._device, -1, True, self._policy)
        else:
            ttl = None if self._ttl is None else float(self._ttl)
            path = os.path.realpath(disk.path) if disk else None
            settings = segment.Settings(self._size, ttl, self._exact, self._policy, fleet, path)
            store = segment.open_store(self._shared, settings, make_secret)
            invalidations_offset = settings.invalidations_offset
        self._open(store, self._ttl, self._exact, self._open_tiers(store, invalidations_offset))

    def _open_tiers(self, store: _core.Store, invalidations_offset: int | None) -> Tiers | None:
        disk, redis, secret, ttl = self._disk, self._redis, self._secret, self._ttl
        disk_tier = redis_tier = None
        if disk:
            store.track_uses()  # before any tier's threads use the store
        with contextlib.ExitStack() as on_failure:
            if redis and secret:
                from servecore.cache.tiers.redis.tier import RedisTier  # it imports redis-py

                redis_tier = RedisTier(
                    self, store, redis, secret, ttl=ttl, invalidations_offset=invalidations_offset
                )
                on_failure.callback(redis_tier.close)
            if disk:
                from servecore.cache.tiers.disk.tier import DiskTier  # it imports sqlite3

                disk_tier = DiskTier(self, store, disk, ttl=ttl, redis=redis_tier)
            on_failure.pop_all()
        return Tiers(store, disk_tier, redis_tier) if disk_tier or redis_tier else None

    def _invalidate(self, name: int | None) -> None:
        """Invalidate one name (a model, version or function), or everything if `name` is None."""
        store = self._store
        try:
            (self._tiers or store).invalidate(name)
        finally:
            store.sweep(name)

    def _claims(self) -> Claims | None:
        """Return the claims for single flight between processes, or None for a private cache."""
        return None if self._shared is None else Claims(self._store, self._flight_timeout)

    @staticmethod
    def unlink(name: str) -> bool:
        """Remove a shared cache, and return whether it existed.

        Processes that are already attached go on using it until they close it.
        """
        return segment.unlink(name)

    def get_or_compute(
        self,
        key: Key,
        compute: Callable[[], Result],
        *,
        ttl: float | None = None,
        copy: bool = True,
    ) -> Result:
        """Return the stored response, or else call `compute()` and store what it returns.

        Callers that miss the same key at the same time share one call, and each gets its own copy.
        """
        response: Result = self._get_local(key, key, copy=copy)
        if response is key:
            _core.check_ttl(ttl)
            response = compute_once(self, key, compute, ttl)
        return response

    async def aget_or_compute(
        self,
        key: Key,
        compute: Callable[[], Awaitable[Result] | Result],
        *,
        ttl: float | None = None,
        copy: bool = True,
    ) -> Result:
        """Like `get_or_compute`, without blocking the event loop. `compute` may be async."""
        response: Result = self._get_local(key, key, copy=copy)
        if response is key:
            _core.check_ttl(ttl)
            response = await async_compute_once(self, key, compute, ttl)
        return response

    def evict(self, count: int = 1) -> int:
        """Remove up to `count` entries, which the policy chooses, and return how many."""
        if operator.index(count) < 0:
            raise ValueError(f"count must be 0 or more, not {count}")
        return self._store.evict(min(count, sys.maxsize))

    def invalidate(self, model: str, version: str | int | None = None) -> None:
        """Remove the entries of a model, or of one of its versions.

        A key that was made for them before this call can no longer find or store a response.
        """
        self._invalidate(self._store.name_id(model, version))

    def clear(self) -> None:
        """Invalidate every model. The counters are not reset."""
        self._invalidate(None)

    def flush(self, timeout: float = 30) -> bool:
        """Wait up to `timeout` seconds for the queued writes to the disk and to Redis.

        Returns whether every write, deletion and invalidation since the last flush was delivered.
        """
        return (tiers := self._tiers) is None or tiers.flush(timeout)

    def stats(self, model: str | None = None) -> Stats:
        """Return the counters of the whole cache, or of one model."""
        return stats_from(self._store.counters(model))

    @contextlib.contextmanager
    def record(
        self, path: str | os.PathLike[str], *, max_size: int | str = DEFAULT_MAX_SIZE
    ) -> Iterator[None]:
        """Record the cache's traffic during a `with` block, for `servecore simulate`.

        The file has digests, sizes and costs, and nothing of a request's contents. It is written
        when the block ends. To keep it within `max_size`, only a sample of the keys may be in it.
        """
        with record(self._store, path, parse_size(max_size, "max_size")):
            yield

    def remote_stats(self) -> RemoteStats | None:
        """Return this process's counters for the remote tier, or None if there is no such tier."""
        return tiers.redis.stats() if (tiers := self._tiers) and tiers.redis else None

    def disk_stats(self) -> DiskStats | None:
        """Return what the disk holds and this process's counters for it, or None if it has none."""
        return tiers.disk.stats() if (tiers := self._tiers) and tiers.disk else None

    def wrap(
        self,
        wrapped: Wrapped,
        /,
        *,
        model: str | None = None,
        version: str | int | None = None,
        ttl: float | None = None,
        audit: float = 0.0,
        batch: Batching | None = None,
    ) -> Wrapped:
        """Return an object that stands in for a model, and caches each row of its answers.

        It takes a SentenceTransformer, a CrossEncoder, a scikit-learn-style estimator, a
        transformers pipeline or LangChain Embeddings. The model's contents are in every key, so a
        refit never gets the old answers. Calls that sample, or whose rows depend on each other, go
        straight to the model.

        `model` is the name for `stats` and `invalidate`: by default, the name of the model's class.
        For a model whose contents cannot be read, `model` and `version` identify it instead. With
        `batch`, the missed rows of concurrent callers run together.
        """
        options = WrapOptions(model=model, version=version, ttl=ttl, audit=audit, batch=batch)
        proxy: Wrapped = wrap(self, wrapped, options)
        return proxy

    @overload
    def memoize(self, function: Method[Params, Result], /) -> MemoizedMethod[Params, Result]: ...
    @overload
    def memoize(self, function: ClassMethod[Params, Result], /) -> Memoized[Params, Result]: ...
    @overload
    def memoize(self, function: Callable[Params, Result], /) -> Memoized[Params, Result]: ...
    @overload
    def memoize(
        self,
        /,
        *,
        model: Model | None = None,
        version: Version | None = None,
        ttl: float | None = None,
        ignore: str | Iterable[str] = (),
        key: Callable[..., Any] | None = None,
        copy: bool = True,
        depends_on: DependsOn | None = None,
        audit: float = 0.0,
        rtol: float = 1e-3,
        atol: float = 1e-5,
    ) -> Decorator: ...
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
        depends_on: DependsOn | None = None,
        audit: float = 0.0,
        rtol: float = 1e-3,
        atol: float = 1e-5,
    ) -> Any:
        """Decorate a function or method, so that a call with equal arguments is a cache hit.

        Without `version`, each function and each instance has its own entries. With `version`, you
        promise that the function's name, `model` and `version` identify the weights, and `self` is
        left out of the key. On a method, `model` and `version` may be functions of `self`. In
        neither case does the cache notice a change to `self`, unless there is a `depends_on`.

        `depends_on` lists what else the answer depends on, such as a model or a `Path`. Their
        contents and the function's code become part of the key, and each call checks them for
        changes. It can replace `version`. On a method, it may be a function of `self`.

        `ignore` names arguments that do not affect the answer. `key` takes the function's arguments
        and returns the tree to hash in their place. `audit` is the fraction of hits to recompute. A
        difference beyond `rtol` and `atol` emits an `AuditWarning`, and is counted in
        `cache_info()`.
        """
        depends_on = self._check_options(model, version, depends_on, ttl)
        wrap = partial(wrap_whole, ttl=ttl, audit=Audit(audit, rtol, atol))
        ignore = ignore if isinstance(ignore, str) else tuple(ignore)

        def decorator(function: Callable[..., Any]) -> Any:
            spec = describe(
                function,
                model=model,
                version=version,
                ignore=ignore,
                depends_on=depends_on,
                key=key,
                copy=copy,
            )
            return decorate(CallSite(self, spec), function, wrap)

        return decorator if function is None else decorator(function)

    def memoize_rows(
        self,
        *names: str,
        model: Model | None = None,
        version: Version | None = None,
        ttl: float | None = None,
        ignore: str | Iterable[str] = (),
        key: Callable[..., Any] | None = None,
        mask: str | None = None,
        audit: float = 0.0,
        rtol: float = 1e-3,
        atol: float = 1e-5,
        depends_on: DependsOn | None = None,
        batch: Batching | None = None,
    ) -> Decorator:
        """Decorate a batch function, so that it is called with only the rows that are not cached.

        The arguments in `names` are split along their first axis, and every other argument is part
        of each row's key. They may be lists, arrays, tensors, frames, Arrow data, CSR matrices or a
        BatchEncoding. The function returns one of those with an element for each row, or a tree of
        them. A row's answer must not depend on the other rows, or on a pandas index.

        `key` takes the arguments, and returns one tree for each row to hash in place of them all.
        `mask` names an attention mask. The right padding that it marks is left out of the key.
        `audit` is the fraction of hits to recompute. A difference beyond `rtol` and `atol` emits an
        `AuditWarning` and is counted in `cache_info()`. With `batch`, the missed rows of concurrent
        callers run together, and a large call is cut up. The other options are those of `memoize`.
        """
        if not names or not all(isinstance(name, str) for name in names):
            raise TypeError('name the arguments to split into rows, as in memoize_rows("texts")')
        depends_on = self._check_options(model, version, depends_on, ttl)
        ignore = ignore if isinstance(ignore, str) else tuple(ignore)
        if not isinstance(batch, Batching | None):
            raise TypeError(
                f"batch must be a servecore.Batching, as in Batching(max_size=32), not {batch!r}"
            )
        options = RowOptions(key=key, ttl=ttl, audit=Audit(audit, rtol, atol), batch=batch)

        def decorator(function: Callable[..., Any]) -> Any:
            spec = describe(
                function,
                model=model,
                version=version,
                ignore=ignore,
                depends_on=depends_on,
                key=key,
            )
            site = CallSite(self, split_spec(spec, function, names, mask))
            return decorate(site, function, partial(wrap_rows, options=options))

        return decorator

    def _check_options(
        self,
        model: Model | None,
        version: Version | None,
        depends_on: DependsOn | None,
        ttl: object,
    ) -> DependsOn | None:
        """Check a decorator's options now, so that a mistake does not wait for the first call.

        Returns `depends_on`, as a tuple if it is a list.
        """
        is_identified = depends_on is not None or (model is not None and version is not None)
        if (self._shared is not None or self._redis) and not is_identified:
            raise ValueError(
                "memoizing on a shared or remote cache needs model= and version=, or depends_on=, "
                "because a function's name does not identify its weights, and the cache outlives "
                "this process"
            )
        if self._disk and version is None and depends_on is None:
            raise ValueError(
                "memoizing on a cache with a disk needs version= or depends_on=, because a "
                "function's name does not identify its weights, and the disk outlives this process"
            )
        _core.check_ttl(ttl)
        _core.check_names(
            "" if model is None or callable(model) else model,
            None if callable(version) else version,
        )
        return None if depends_on is None else check_depends_on(depends_on)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or pickle has the same settings. Its memory starts empty, unless it is shared."""
        return copyreg.__newobj__, (type(self),), object.__getstate__(self)  # type: ignore[attr-defined]

    def __setstate__(self, state: tuple[dict[str, Any] | None, dict[str, Any]]) -> None:
        attributes, slots = state
        self._policy, self._disk = "lru", None  # an earlier release's pickle has neither
        for name, value in ((attributes or {}) | slots).items():
            setattr(self, name, value)
        self._open_store()

    def __len__(self) -> int:
        return self._store.counters(None)["entries"]

    def __bool__(self) -> bool:
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        device = "" if self._device is None else f", device='cuda:{self._device}'"
        shared = "" if self._shared is None else f", shared={self._shared!r}"
        remote = "" if self._redis is None else f", remote={self._redis!r}"
        disk = "" if self._disk is None else f", disk={self._disk!r}"
        policy = "" if self._policy == "lru" else f", policy={self._policy!r}"
        options = f"ttl={self._ttl}, exact={self._exact}{policy}{shared}{device}{disk}{remote}"
        return f"Cache({self._size}, {options})"


_core.define_methods(Cache)


def outlives_process(cache: Cache) -> bool:
    """Whether a later run of the program can find this cache's entries."""
    is_named = cache._shared is not None and not segment.is_temporary(cache._shared)
    return is_named or cache._redis is not None or cache._disk is not None


def epoch_of(cache: Cache, model: str, version: int, token: bytes) -> bytes:
    """Return a value for another model's keys, which changes when this version is invalidated.

    Epochs mean nothing on another host, so with Redis it includes `token`, which must be random.
    """
    try:
        digest = cache.key(None, model=model, version=version)._digest.to_bytes(16)
    except ValueError:  # the cache is closed
        return token
    return digest if cache._redis is None else digest + token


# `get_local(cache, key)` is `Cache.get` without the tiers, so it never waits on I/O.
get_local = Cache._get_local
# Like `Cache.key`, for a dict whose first item by name is ours. That item's bytes do not count
# towards the 1 KiB up to which a request is compared exactly.
key_with_context = Cache._key_with_context

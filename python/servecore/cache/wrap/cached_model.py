"""Runs a wrapped model's calls through `memoize_rows`, or straight on the model."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from servecore.batching.settings import Batching
from servecore.cache.fingerprint.walk import Unreadable
from servecore.cache.wrap.adapter import Adapter, Args, Kwargs, Plan, Uncached
from servecore.cache.wrap.langchain import EmbeddingsAdapter
from servecore.cache.wrap.sentence_transformers import (
    CrossEncoderAdapter,
    SentenceTransformerAdapter,
)
from servecore.cache.wrap.sklearn import EstimatorAdapter
from servecore.cache.wrap.transformers import PipelineAdapter
from servecore.values.codec import qualified_name

_ADAPTERS: list[type[Adapter]] = [
    SentenceTransformerAdapter,
    CrossEncoderAdapter,
    PipelineAdapter,
    EmbeddingsAdapter,
    EstimatorAdapter,
]
_MAX_WARNINGS = 16

_log = logging.getLogger("servecore.cache")


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class WrapOptions:
    model: str | None
    version: str | int | None
    ttl: float | None
    audit: float
    batch: Batching | None
    # `version` names the model as it was wrapped. Each later state has random bytes of its own.
    revision: bytes = b""

    def revised(self) -> "WrapOptions":
        return self if self.version is None else dataclasses.replace(self, revision=os.urandom(16))


class CachedModel:
    def __init__(self, cache: Any, model: Any, options: WrapOptions) -> None:
        adapter = next((each for each in _ADAPTERS if each.accepts(model)), None)
        if adapter is None:
            kind = "a class" if isinstance(model, type) else qualified_name(type(model))
            raise TypeError(
                f"cannot wrap {kind}: it is not a SentenceTransformer, a CrossEncoder, a "
                "transformers pipeline, LangChain Embeddings, or a scikit-learn-style estimator "
                "that predicts or transforms. Write a function that calls it, and decorate that "
                "with memoize or memoize_rows, with depends_on=[model]."
            )
        if options.version is not None and options.model is None:
            raise ValueError("version= needs model=, a name that no other weights have")
        if callable(options.model) or callable(options.version):
            raise TypeError("wrap takes a string for model=, and a string or integer for version=")
        self.cache, self.model, self.options = cache, model, options
        self.adapter = adapter(model)
        self._warned: set[tuple[str, str]] = set()
        self._memoized: tuple[Kwargs, dict[bool, Callable[..., Any]]] = {}, {}
        self._check_readable(self._function(self._contents(), is_async=False))

    def call(self, method: str, args: Args, kwargs: Kwargs) -> Any:
        attempt = _Attempt(is_async=False)
        try:
            if cached_call := self._prepare(attempt, method, args, kwargs):
                return attempt.plan.finish(cached_call())
        except (TypeError, ValueError) as error:
            if self._recover(method, attempt, error):
                return attempt.plan.finish(attempt.outcome)
        return getattr(self.model, method)(*args, **kwargs)

    async def call_async(self, method: str, args: Args, kwargs: Kwargs) -> Any:
        attempt = _Attempt(is_async=True)
        try:
            if cached_call := self._prepare(attempt, method, args, kwargs):
                return attempt.plan.finish(await cached_call())
        except (TypeError, ValueError) as error:
            if self._recover(method, attempt, error):
                return attempt.plan.finish(attempt.outcome)
        return await getattr(self.model, method)(*args, **kwargs)

    def note_change(self, *, in_place: bool = False) -> None:
        """A write `in_place` may be to a large array, which `depends_on` does not watch."""
        self.options = self.options.revised()
        if in_place:
            self._memoized = {}, {}

    def _prepare(
        self, attempt: "_Attempt", method: str, args: Args, kwargs: Kwargs
    ) -> Callable[[], Any] | None:
        """Return the call as one of a memoized function, or None if it has no rows."""
        attempt.plan = plan = self.adapter.plan(method, args, kwargs)
        if not _count(plan.rows):
            return None
        options, contents = self.options, self._contents()
        attempt.is_current = lambda: (
            self.options is options and _same_objects(self._contents(), contents)
        )
        function = self._function(contents, is_async=attempt.is_async)
        return functools.partial(function, plan.rows, method, options.revision, attempt, **plan.key)

    def _recover(self, method: str, attempt: "_Attempt", error: Exception) -> bool:
        """Return whether the model has already answered the whole call that could not be cached."""
        if error is attempt.outcome and not isinstance(error, Uncached):  # the model's own error
            if attempt.is_whole:
                raise error
            return False  # The bare call will say which of the caller's rows is at fault.
        if len(self._warned) < _MAX_WARNINGS and (method, str(error)) not in self._warned:
            self._warned.add((method, str(error)))
            _log.warning("a call of %s.%s is not cached: %s", self._name, method, error)
        return attempt.is_whole and not isinstance(attempt.outcome, Exception)

    @property
    def _name(self) -> str:
        return type(self.model).__name__ if self.options.model is None else self.options.model

    def _contents(self) -> Kwargs:
        return self.adapter.contents() if self.options.version is None else {}

    def _function(self, contents: Kwargs, *, is_async: bool) -> Callable[..., Any]:
        """Return the memoized function. `depends_on` sees a change inside one of the model's
        contents, and the function is made again when one of them is replaced."""
        known, functions = self._memoized
        if not _same_objects(contents, known):
            functions = {}
            self._memoized = contents, functions
        if is_async not in functions:
            functions[is_async] = self._memoize(contents, is_async)
        return functions[is_async]

    def _memoize(self, contents: Kwargs, is_async: bool) -> Callable[..., Any]:
        def run(rows: Any, method: str, revision: bytes, attempt: _Attempt, **key: Any) -> Any:
            return attempt.run(rows)

        async def run_async(
            rows: Any, method: str, revision: bytes, attempt: _Attempt, **key: Any
        ) -> Any:
            return await attempt.run_async(rows)

        options, cls = self.options, type(self.model)
        function = run_async if is_async else run
        function.__module__, function.__qualname__ = cls.__module__, cls.__qualname__  # for audits
        identity: Kwargs = {"version": options.version}
        if options.version is None:
            identity = {"depends_on": [cls, SimpleNamespace(**contents)]}
        decorator = self.cache.memoize_rows(
            "rows",
            model=self._name,
            ttl=options.ttl,
            audit=options.audit,
            batch=options.batch,
            ignore="attempt",
            **identity,
        )
        memoized: Callable[..., Any] = decorator(function)
        return memoized

    def _check_readable(self, memoized: Any) -> None:
        """Read the contents now, which the first call would otherwise do."""
        dependencies = memoized.cache_info.__self__.dependencies
        try:
            if dependencies is not None:
                dependencies.token(None)
        except TypeError as error:
            if not isinstance(cause := error.__context__, Unreadable):
                raise
            path = "".join(reversed(cause.steps)).lstrip(".")
            raise TypeError(
                f"cannot wrap {qualified_name(type(self.model))}, because {path} cannot be read: "
                f"{cause.reason} Pass model= and version= to wrap, and change the version "
                "whenever its answers change."
            ) from None


class _Attempt:
    """Runs one call's missing rows and keeps the outcome, so that they need not run twice."""

    plan: Plan
    is_current: Callable[[], bool]  # whether the model is still the one that the keys stand for
    outcome: Any = None  # what the model returned or raised
    is_whole = False  # whether it was given all of the call's rows

    def __init__(self, *, is_async: bool) -> None:
        self.is_async = is_async

    def run(self, rows: Any) -> Any:
        with self._running(rows):
            self.outcome = self.plan.run(rows)
        return self.outcome

    async def run_async(self, rows: Any) -> Any:
        with self._running(rows):
            self.outcome = await self.plan.run(rows)
        return self.outcome

    @contextlib.contextmanager
    def _running(self, rows: Any) -> Iterator[None]:
        self.is_whole = rows is self.plan.rows
        try:
            yield
        except Exception as error:
            self.outcome = error
            raise
        if not self.is_current():
            raise Uncached("the model changed while it ran")


def _count(rows: Any) -> int:
    shape = getattr(rows, "shape", None)
    return int(shape[0]) if shape else len(rows)


def _same_objects(left: Kwargs, right: Kwargs) -> bool:
    return left.keys() == right.keys() and all(
        value is right[name] or (type(value) is type(right[name]) is str and value == right[name])
        for name, value in left.items()
    )

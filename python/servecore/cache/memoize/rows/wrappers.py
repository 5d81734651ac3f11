"""The wrappers that `Cache.memoize_rows` returns."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from servecore import _core
from servecore.cache.memoize.audit import Audit
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.call_spec import is_async, is_generator
from servecore.cache.memoize.changes import watch_call
from servecore.cache.memoize.rows.arguments import Args, Kwargs, RowArguments
from servecore.cache.memoize.rows.audit import compare_rows
from servecore.cache.memoize.rows.missing import MissingRows
from servecore.cache.singleflight.rules import single_flight
from servecore.cache.singleflight.steps import Step, Steps, run_async, run_blocking


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class RowOptions:
    key: Callable[..., Any] | None
    ttl: float | None
    audit: Audit


def wrap_rows(site: CallSite, function: Callable[..., Any], *, options: RowOptions) -> Any:
    if is_generator(function):
        raise TypeError(f"cannot split {site.spec.name} into rows: it is a generator. Use memoize.")
    arguments = RowArguments(site, options.key)
    audit = options.audit
    auditing = audit.share > 0

    def memoized(*args: Any, **kwargs: Any) -> Any:
        batch = arguments.look_up(args, kwargs)
        if not auditing and (output := batch.output()) is not None:
            return output
        return run_blocking(complete(batch, args, kwargs, in_task=False))

    async def async_memoized(*args: Any, **kwargs: Any) -> Any:
        batch = arguments.look_up(args, kwargs)
        if not auditing and (output := batch.output()) is not None:
            return output
        return await run_async(complete(batch, args, kwargs, in_task=True))

    def complete(batch: _core.RowBatch, args: Args, kwargs: Kwargs, *, in_task: bool) -> Steps[Any]:
        """Obtain the batch's missing rows, audit a sample of its hits, and return its output."""

        def call(rows: list[int]) -> Any:
            """Call the function on these rows, which are in ascending order."""
            selected = None if len(rows) == batch.rows else rows
            fewer_args, fewer_kwargs = arguments.select(args, kwargs, selected)
            return function(*fewer_args, **fewer_kwargs)

        uncached = partial(function, *args, **kwargs)
        if batch.rows == 0:
            return (yield Step(uncached, uncached))
        digest = partial(arguments.digest, args, kwargs) if in_task else None
        is_current = watch_call(site, args, kwargs, digest)
        index = arguments.index(args, kwargs)
        missing = MissingRows(site, batch, call, options.ttl, index, is_current)
        yield from missing.fetch_from_disk()
        audited = [row for row in missing.hit_rows() if audit.draw()] if auditing else []
        yield from single_flight(missing, in_task=in_task)
        if (output := batch.output()) is None:  # the call changed before its rows were computed
            return (yield Step(uncached, uncached))
        if audited and (is_current is None or is_current()):
            recomputed = yield Step(call, call, audited)
            if is_current is None or is_current():
                compare_rows(audit, site, output, audited, recomputed)
        return output

    return async_memoized if is_async(function) else memoized

"""The wrappers that `Cache.memoize_rows` returns."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from servecore import _core
from servecore.batching.settings import Batching
from servecore.cache.memoize.audit import Audit
from servecore.cache.memoize.call_site import CallSite
from servecore.cache.memoize.call_spec import is_async, is_generator
from servecore.cache.memoize.changes import watch_call, watch_digest
from servecore.cache.memoize.rows.arguments import Args, Kwargs, RowArguments
from servecore.cache.memoize.rows.audit import compare_rows
from servecore.cache.memoize.rows.batcher import RowBatcher
from servecore.cache.memoize.rows.missing import DirectRows
from servecore.cache.singleflight.rules import single_flight
from servecore.cache.singleflight.steps import Step, Steps, run_async, run_blocking


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class RowOptions:
    key: Callable[..., Any] | None
    ttl: float | None
    audit: Audit
    batch: Batching | None


def wrap_rows(site: CallSite, function: Callable[..., Any], *, options: RowOptions) -> Any:
    if is_generator(function):
        raise TypeError(f"cannot split {site.spec.name} into rows: it is a generator. Use memoize.")
    arguments = RowArguments(site, options.key)
    audit = options.audit
    auditing = audit.share > 0
    batcher = options.batch and RowBatcher(site, function, arguments, options.batch, options.ttl)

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
            return uncached(*fewer_args, **fewer_kwargs)

        queue = batcher if batcher and not batcher.would_deadlock() else None
        uncached = queue.run_alone if queue else function
        if batch.rows == 0:
            return (yield partial(uncached, *args, **kwargs))
        same_dependencies = is_current = watch_call(site, args, kwargs, None)
        if in_task:
            is_current = watch_digest(partial(arguments.digest, args, kwargs), same_dependencies)
        missing = DirectRows(
            site, batch, options.ttl, is_current, call, arguments.index(args, kwargs)
        )
        yield from missing.fetch_from_disk()
        audited = [row for row in _hit_rows(batch) if audit.draw()] if auditing else []
        if queue is None:
            # The function of a batch must not wait for callers who are queued behind that batch.
            yield from single_flight(missing, in_task, list(batch.missing) if batcher else ())
        elif not missing.has_changed():
            yield from queue.obtain(batch, args, kwargs, same_dependencies)
        if (output := batch.output()) is None:  # the call changed before its rows were computed
            return (yield partial(uncached, *args, **kwargs))
        if audited and not missing.has_changed():
            recomputed = yield Step(call, call, audited)
            if not missing.has_changed():
                compare_rows(audit, site, output, audited, recomputed)
        return output

    return async_memoized if is_async(function) else memoized


def _hit_rows(batch: _core.RowBatch) -> list[int]:
    missed = {row for rows in batch.missing.values() for row in rows}
    return [row for row in range(batch.rows) if row not in missed]

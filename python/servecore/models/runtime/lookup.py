"""The first step of every request: make its key, and look in the local cache."""

import contextlib
from time import perf_counter_ns

from servecore._core import add_counts
from servecore.cache.cache import get_local, key_with_context
from servecore.cache.memoize.rows.tensors import look_up_rows
from servecore.cache.singleflight.compute import skip_disk
from servecore.models.backends.base import Tensors
from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.runtime.pending_request import PendingRequest
from servecore.models.runtime.pending_rows import PendingRows
from servecore.models.runtime.request import NO_OPTIONS, Inputs, Options, Outputs
from servecore.models.runtime.request_stats import HIT_NS, HITS, LAST_AT
from servecore.models.runtime.resolved_members import ResolvedMembers
from servecore.models.runtime.servable import Servable

# A key is made from the inputs plus one extra item with this name. That item holds everything else
# that affects the answer: the version's identity, the options and the models that it uses.
_CONTEXT = "\0"


def look_up(
    loaded: LoadedVersion,
    inputs: Inputs,
    options: Options,
    fresh: bool = False,
    members: ResolvedMembers | None = None,
) -> Outputs | PendingRequest:
    """Return the cached outputs, or else a `PendingRequest` for the caller to run.

    The caller needs no hold on the version. A hit skips validation, because an equal request
    passed validation before its answer was stored.
    """
    start = perf_counter_ns()
    if (model := loaded.model) is None:  # it has been finalised
        return PendingRequest(loaded, inputs, options, fresh, members, start)
    context = model.identity if options is NO_OPTIONS else (model.identity, *options)
    if model.uses_others:
        members = members or model.context.add_callees(model.resolve_members(), model)
        if members.identity:
            context = context, members.identity
    if (cache := model.cache) is None:
        if model.row_site is None or fresh:
            return PendingRequest(loaded, inputs, options, fresh, members, start)
        if isinstance(found := _look_up_rows(loaded, model, inputs, options, members, start), dict):
            return _hit(found, model, members, start)
        return found
    try:
        request = {**inputs, _CONTEXT: context}
        key = key_with_context(cache, request, model=loaded.name, version=loaded.version)
    except (TypeError, ValueError):  # validation will report the cause, if the request is invalid
        return PendingRequest(loaded, inputs, options, fresh, members, start)
    # Check `superseded` only after making the key. A reload sets it and then invalidates. So if it
    # is still unset, the key predates that invalidation, and the cache will refuse a late put.
    if loaded.superseded or _CONTEXT in inputs or (members and members.any_superseded()):
        return PendingRequest(loaded, inputs, options, fresh, members, start)
    if fresh or (found := get_local(cache, key)) is None:
        if not _uses_disk(model, members):
            skip_disk(key)
        return PendingRequest(loaded, inputs, options, fresh, members, start, (cache, key), look_up)
    return _hit(found, model, members, start)


def _look_up_rows(
    loaded: LoadedVersion,
    model: Servable,
    inputs: Inputs,
    options: Options,
    members: ResolvedMembers | None,
    start: int,
) -> Tensors | PendingRequest:
    """Rows are validated first, since rows that were each valid can make a request that is not."""
    assert model.row_site is not None
    batch = None
    with contextlib.suppress(TypeError, ValueError):  # the request will report the cause
        tensors, rows = model.signature.check_inputs(inputs)
        if rows:
            identity = model.identity, (members and members.identity) or None
            batch = look_up_rows(model.row_site, tensors, identity, options)
    if batch is None or loaded.superseded or (members and members.any_superseded()):
        return PendingRequest(loaded, inputs, options, False, members, start)
    found: Tensors | None = batch.output()
    if found is not None:
        return found
    if not (uses_disk := _uses_disk(model, members)):
        for key in batch.missing:
            skip_disk(key)
    return PendingRows(loaded, inputs, options, members, start, batch, uses_disk)


def _uses_disk(model: Servable, members: ResolvedMembers | None) -> bool:
    return model.context.is_identified and (members is None or members.are_identified())


def _hit(tensors: Tensors, model: Servable, members: ResolvedMembers | None, start: int) -> Outputs:
    outputs, counters = Outputs(tensors), model.counters
    outputs.labels = (members and members.labels) or model.labels
    outputs.version, outputs.cached, outputs.insert_ns = model.version, True, 0
    outputs.lookup_ns = elapsed = perf_counter_ns() - start
    add_counts(counters, HITS, 1, HIT_NS, elapsed)
    counters[LAST_AT] = start
    return outputs

"""The first step of every request: make its key, and look in the local cache."""

from time import perf_counter_ns

from servecore._core import add_counts
from servecore.cache.cache import get_local
from servecore.cache.singleflight.compute import skip_disk
from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.runtime.pending_request import PendingRequest
from servecore.models.runtime.request import NO_OPTIONS, Inputs, Options, Outputs
from servecore.models.runtime.request_stats import HIT_NS, HITS, LAST_AT
from servecore.models.runtime.resolved_members import ResolvedMembers

# A key is made from the inputs plus one extra item with this name. That item holds everything else
# that affects the answer: the version's identity, the options and any ensemble members.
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
    if model.is_ensemble:
        members = members or model.resolve_members()
        context = context, members.identity
    if (cache := model.cache) is None:
        return PendingRequest(loaded, inputs, options, fresh, members, start)
    try:
        key = cache.key({**inputs, _CONTEXT: context}, model=loaded.name, version=loaded.version)
    except (TypeError, ValueError):  # validation will report the cause, if the request is invalid
        return PendingRequest(loaded, inputs, options, fresh, members, start)
    # Check `superseded` only after making the key. A reload sets it and then invalidates. So if it
    # is still unset, the key predates that invalidation, and the cache will refuse a late put.
    if loaded.superseded or _CONTEXT in inputs or (members and members.any_superseded()):
        return PendingRequest(loaded, inputs, options, fresh, members, start)
    if fresh or (found := get_local(cache, key)) is None:
        if not model.context.is_identified or (members and not members.are_identified()):
            skip_disk(key)
        return PendingRequest(loaded, inputs, options, fresh, members, start, (cache, key))
    outputs = Outputs(found)
    outputs.version, outputs.cached, outputs.insert_ns = loaded.version, True, 0
    outputs.lookup_ns = elapsed = perf_counter_ns() - start
    counters = model.counters
    add_counts(counters, HITS, 1, HIT_NS, elapsed)
    counters[LAST_AT] = start
    return outputs

"""What requests need from one version, whether it runs on a backend or is an ensemble."""

import abc
import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from servecore._core import Counter
from servecore.cache import Cache
from servecore.cache.memoize.rows.tensors import site_for
from servecore.errors import InvalidConfig
from servecore.models.agents.chain import AgentChain
from servecore.models.backends.calls import Caller
from servecore.models.config.batching import DynamicBatching
from servecore.models.config.labels import read_labels
from servecore.models.config.parameters import CACHE_ROWS, caches_rows, is_cached
from servecore.models.config.types import Config, is_ensemble
from servecore.models.runtime.execution import Execution
from servecore.models.runtime.request_stats import Counters
from servecore.models.runtime.resolved_members import NO_MEMBERS, Callee, Calls, ResolvedMembers
from servecore.models.runtime.signature import LenientOutputs, Signature


class RecordingCaller(Caller, Protocol):
    def made(self) -> Calls: ...


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class VersionContext:
    """What a load gives to each version that it builds."""

    name: str
    version: int
    folder: Path  # the model's, as its agents left it
    identity: bytes  # a digest of everything that affects the version's answers
    is_identified: bool  # False if the model may read something that `identity` does not cover
    cache: Cache | None  # the repository's, even if this model does not use it
    counters: Counters
    max_execution_seconds: float | None  # the repository's, which the config may override
    new_caller: Callable[["Servable", bool], RecordingCaller]  # for a batch, which may be `fresh`
    add_callees: Callable[[ResolvedMembers, "Servable"], ResolvedMembers]
    agents: AgentChain
    overridden: bool  # its config came with the load call, and not from the repository
    upload: object  # files that came with the load call; they are deleted once nothing refers to it


class Servable(abc.ABC):
    """Built whole by its constructor. Afterwards only the counters and its calls change."""

    def __init__(self, context: VersionContext, config: Config) -> None:
        self.context, self.config = context, config
        # Copied out of the context, to save a cache hit some attribute lookups.
        self.name, self.version, self.identity = context.name, context.version, context.identity
        self.counters = context.counters
        self.is_ensemble = is_ensemble(config)
        self.uses_others = self.is_ensemble  # or it has called another model
        self.callees: set[tuple[str, int | None]] = set()  # the names and versions that it called
        self.waits_for: dict[object, Callee] = {}  # its calls in progress
        self.signature, self.batching = Signature(config), DynamicBatching(config)
        self.labels = read_labels(config, context.folder)
        # Whole requests go in `cache`, or else rows through `row_site`.
        self.cache, self.row_site = context.cache if is_cached(config) else None, None
        self.lenient: LenientOutputs | None = LenientOutputs(
            f"version {self.version} of model {self.name!r}", self.signature
        )
        if caches_rows(config):
            self.lenient = None  # outputs that do not fit cannot be trusted to split into rows
            if not self.signature.max_batch_size:
                raise InvalidConfig(f"{CACHE_ROWS} needs a max_batch_size, for there to be rows")
            if context.cache:
                self.cache, self.row_site = None, site_for(context.cache, self.name, self.version)
        self.instance_groups: list[Config] = []  # with the defaults and devices filled in
        self.queued = Counter()  # executions for async requests that are waiting or running

    @abc.abstractmethod
    def run(self, execution: Execution) -> None:
        """Set the execution's results."""

    @abc.abstractmethod
    async def async_run(self, execution: Execution) -> None: ...

    def resolve_members(self) -> ResolvedMembers:
        """Return the members' versions that are being served now."""
        return NO_MEMBERS

    def would_queue(self) -> bool:
        """Whether a request that came now might not start at once."""
        return True

    @abc.abstractmethod
    def why_not_ready(self) -> str:
        """Return "" if it is ready."""

    def close(self) -> None:
        self.context.agents.close_version(self._finalise)

    def _finalise(self) -> None:  # noqa: B027
        """Release what the version holds."""

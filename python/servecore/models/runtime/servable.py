"""What requests need from one version, whether it runs on a backend or is an ensemble."""

import abc
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from servecore._core import Counter
from servecore.cache import Cache
from servecore.models import forks
from servecore.models.agents.chain import AgentChain
from servecore.models.backends.base import Tensors
from servecore.models.config.types import Config, is_ensemble
from servecore.models.runtime.request_stats import Counters
from servecore.models.runtime.resolved_members import ResolvedMembers
from servecore.models.runtime.signature import Signature


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class VersionContext:
    """What a load gives to each version that it builds."""

    name: str
    version: int
    identity: bytes  # a digest of everything that affects the version's answers
    is_identified: bool  # False if the model may read something that `identity` does not cover
    cache: Cache | None  # the repository's, even if this model does not use it
    counters: Counters
    agents: AgentChain
    overridden: bool  # its config came with the load call, and not from the repository
    upload: object  # files that came with the load call; they are deleted once nothing refers to it


class Servable(abc.ABC):
    """Built whole by its constructor. Afterwards only `queued` and the counters change."""

    def __init__(self, context: VersionContext, config: Config, *, threads: int) -> None:
        self.context, self.config = context, config
        # Copied out of the context, to save a cache hit some attribute lookups.
        self.name, self.version, self.identity = context.name, context.version, context.identity
        self.counters = context.counters
        self.cache = context.cache if config.get("response_cache", {}).get("enable") else None
        self.is_ensemble = is_ensemble(config)
        self.signature = Signature(config)
        self.queued = Counter()  # async requests that are waiting or running
        # Runs async requests. Each version has its own threads, so a slow model starves no other.
        self._executor = ThreadPoolExecutor(threads, "servecore-infer")
        self._pid = os.getpid()

    @abc.abstractmethod
    def run(
        self,
        inputs: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
        members: ResolvedMembers | None = None,
        fresh: bool = False,
    ) -> tuple[Tensors, int]:
        """Validate and run a request. Return the outputs, and the number of rows in the batch."""

    def submit(self, job: Callable[..., Tensors], *args: Any) -> Future[Tensors]:
        if os.getpid() != self._pid:
            raise forks.lost(f"the threads that run model {self.name!r} for ainfer")
        return self._executor.submit(job, *args)

    def close(self) -> None:
        self._executor.shutdown(wait=False)  # the caller may be one of its threads
        self.context.agents.close_version(self._finalise)

    def _finalise(self) -> None:  # noqa: B027
        """Release what the version holds."""

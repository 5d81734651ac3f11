"""The server's operations, independent of any transport.

A front end parses a request, calls `Service`, and formats the result.
"""

import asyncio
from collections.abc import Coroutine, Mapping
from time import perf_counter
from typing import Any

import servecore
from servecore.errors import InvalidRequest, ModelUnavailable
from servecore.models import ModelState, Outputs, Repository
from servecore.models.lifecycle.states import Version
from servecore.models.repository.repository import all_models_ready, dispatcher_of, unused_members
from servecore.models.runtime.request import Inputs, Names, Parameters, Schedule
from servecore.models.runtime.signature import Signature
from servecore.serve import reports
from servecore.serve.errors import PermissionDenied
from servecore.serve.reports import Report

Execution = Coroutine[Any, Any, Outputs]

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "model_repository(unload_dependents)",
    "parameters",
    "schedule_policy",
    "statistics",
)


class Service:
    """Inference, status and model control.

    A `Report` is a dict with the fields of one of the Open Inference Protocol's messages.
    """

    def __init__(
        self,
        repo: Repository,
        *,
        max_queue: int,
        strict_readiness: bool,
        allow_load_overrides: bool,
    ) -> None:
        if not isinstance(repo, Repository):
            raise TypeError(f"repo must be a servecore.Repository, not {type(repo).__name__}")
        if max_queue < 1:
            raise ValueError(f"max_queue must be 1 or more, not {max_queue}")
        self._repo, self._dispatcher, self._max_queue = repo, dispatcher_of(repo), max_queue
        self._strict_readiness, self._allow_load_overrides = strict_readiness, allow_load_overrides

    def infer(
        self,
        name: str,
        version: Version,
        inputs: Inputs,
        outputs: Names,
        parameters: Parameters,
        fresh: bool,
        priority: int = 0,
        timeout_us: int = 0,
    ) -> Outputs | Execution:
        """Return a hit at once. For a miss, return a coroutine, which the caller must await.

        The inputs must not change until then. `priority` and `timeout_us` are Triton's parameters.
        """
        found = self._dispatcher.look_up(name, version, inputs, outputs, parameters, fresh)
        if isinstance(found, Outputs):
            return found
        schedule = Schedule(
            began_at=perf_counter(),
            priority=priority,
            timeout_us=timeout_us,
            queue_limit=self._max_queue,
        )
        return self._dispatcher.async_run(found, version, schedule)

    def signature(self, name: str, version: Version) -> Signature:
        with self._repo.acquire(name, version) as held:
            signature: Signature = held.model.signature
        return signature

    def identity(self, name: str) -> object:
        """Return a value that changes when the model, or one of its members, is swapped."""
        with self._repo.acquire(name) as held:
            return held.version, held.model.identity, held.model.resolve_members().identity

    def is_ready(self) -> bool:
        repo = self._repo
        return not repo.stopped and (not self._strict_readiness or all_models_ready(repo))

    def is_model_ready(self, name: str, version: Version) -> bool:
        return not self._repo.stopped and self._repo.state(name, version) is ModelState.READY

    def server_metadata(self) -> Report:
        return {"name": "servecore", "version": servecore.__version__, "extensions": _EXTENSIONS}

    def model_metadata(self, name: str, version: Version) -> Report:
        return reports.metadata(self._repo, name, version)

    def model_config(self, name: str, version: Version) -> Report:
        return reports.config(self._repo, name, version)

    def statistics(self, name: str | None, version: Version) -> Report:
        return reports.statistics(self._repo, name, version)

    async def index(self, *, ready_only: bool) -> list[Report]:
        rows = await asyncio.to_thread(reports.index, self._repo)
        return [row for row in rows if not ready_only or row.get("state") == "READY"]

    def check_control(self, *, with_overrides: bool = False) -> None:
        """Raise unless loads and unloads are allowed.

        `load` and `unload` check this too. A front end calls it to refuse a request before reading
        or decoding its body.
        """
        if self._repo.control != "explicit":
            raise InvalidRequest(
                f'loads and unloads need explicit model control, not "{self._repo.control}"'
            )
        if with_overrides and not self._allow_load_overrides:
            raise PermissionDenied(
                "a load may bring a config or files only with --allow-load-overrides"
            )

    async def load(self, name: str, *, config: str | None, files: Mapping[str, bytes]) -> None:
        """Return once the model is served. Cancelling this does not cancel the load."""
        self.check_control(with_overrides=bool(files) or config is not None)
        try:
            loading = await asyncio.to_thread(self._repo.load, name, config=config, files=files)
            await asyncio.shield(asyncio.wrap_future(loading))
        except ModelUnavailable as error:  # Triton reports a failed load as the caller's error
            raise InvalidRequest(str(error)) from None

    async def unload(self, name: str, *, dependents: bool) -> None:
        """With `dependents`, also unload the models that were loaded only for this ensemble."""
        self.check_control()
        names = [name, *(unused_members(self._repo, name) if dependents else ())]
        unloads = [asyncio.wrap_future(self._repo.unload(each)) for each in names]
        await asyncio.shield(asyncio.gather(*unloads))

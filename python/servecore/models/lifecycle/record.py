"""All that is known about one model. Its states are derived from this, and never stored."""

import collections
import dataclasses
from collections.abc import Callable
from concurrent.futures import Future

from servecore.errors import Error, ModelNotFound, ModelUnavailable
from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.lifecycle.states import ModelState, VersionState

# A load or an unload. Its future completes once the versions that it returns are finalised.
Operation = Callable[["ModelRecord"], list[LoadedVersion]]

_REMEMBERED_VERSIONS = 1024


@dataclasses.dataclass(slots=True)
class ModelRecord:
    """Guarded by the load queue's lock."""

    name: str
    ready: dict[int, LoadedVersion] = dataclasses.field(default_factory=dict)
    loading: tuple[int, ...] = ()
    # Versions that are retired but not yet finalised, each with the reason for its retirement.
    draining: dict[LoadedVersion, str] = dataclasses.field(default_factory=dict)
    # Versions that were finalised or failed to load, each with the reason.
    ended: dict[int, str] = dataclasses.field(default_factory=dict)
    failure: str = ""  # why the last load failed, if it did
    busy: bool = False  # a thread is running the operations, or is scheduled to
    waiting_for: tuple[str, ...] = ()  # the models that the first operation needs
    # The first operation is the one that is running.
    operations: collections.deque[tuple[Operation, Future[None]]] = dataclasses.field(
        default_factory=collections.deque
    )

    def end(self, version: int, reason: str) -> None:
        self.ended.pop(version, None)
        self.ended[version] = reason
        if len(self.ended) > _REMEMBERED_VERSIONS:
            del self.ended[next(iter(self.ended))]

    def is_blank(self) -> bool:
        return not (self.ready or self.draining or self.ended or self.failure or self.operations)

    def current_states(self) -> dict[int, VersionState]:
        """Return the state of each version that has not ended. Its cost does not grow with those.

        During a reload, one version number can be in several states at once. READY then takes
        precedence, followed by LOADING and UNLOADING.
        """
        found = [
            (loaded.version, ModelState.UNLOADING, why) for loaded, why in self.draining.items()
        ]
        found += [(version, ModelState.LOADING, "") for version in self.loading]
        found += [(version, ModelState.READY, "") for version in self.ready]
        found.sort(key=lambda entry: entry[0])
        return {version: VersionState(state=state, reason=why) for version, state, why in found}

    def with_ended(self, current: dict[int, VersionState]) -> dict[int, VersionState]:
        versions = sorted({*self.ended, *current})
        return {version: self._state_of(version, current) for version in versions}

    def state(self, version: int | None, current: dict[int, VersionState]) -> ModelState:
        """With no version, return the state of the version that is closest to READY."""
        if version is not None:
            return self._state_of(version, current).state
        present = {known.state for known in current.values()}
        for state in ModelState.READY, ModelState.LOADING, ModelState.UNLOADING:
            if state in present:
                return state
        return (
            ModelState.UNAVAILABLE if present or self.ended or self.failure else ModelState.UNKNOWN
        )

    def error_for(self, version: int | None) -> Error:
        """Return the error for a request that found no ready version."""
        if version is None:
            ended = next(reversed(self.ended.values()), "it is being loaded or unloaded")
            why = "it is loading" if self.loading else self.failure or ended
            return ModelUnavailable(f"model {self.name!r} has no ready version: {why}")
        known = self._state_of(version, self.current_states())
        if known.state is not ModelState.UNKNOWN:
            why = f": {known.reason}" if known.reason else ""
            return ModelUnavailable(
                f"version {version} of model {self.name!r} is {known.state.name}{why}"
            )
        return ModelNotFound(
            f"model {self.name!r} has no version {version}; it serves {sorted(self.ready)}"
        )

    def _state_of(self, version: int, current: dict[int, VersionState]) -> VersionState:
        if version in current:
            return current[version]
        if version in self.ended:
            return VersionState(state=ModelState.UNAVAILABLE, reason=self.ended[version])
        return VersionState(state=ModelState.UNKNOWN)

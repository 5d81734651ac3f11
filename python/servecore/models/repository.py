"""Serves the models in a folder that is laid out as Triton's."""

import concurrent.futures
import contextlib
import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Literal, Self

from servecore.artifacts import check_name
from servecore.cache import Cache
from servecore.errors import InvalidRequest, ModelNotFound, ModelUnavailable
from servecore.models.agents import Agent
from servecore.models.backends.base import Backend, Config
from servecore.models.config import parse_config
from servecore.models.files import Snapshot
from servecore.models.inference import (
    NO_OPTIONS,
    Inputs,
    ModelHandle,
    Names,
    Outputs,
    Parameters,
    look_up,
    options_from,
)
from servecore.models.loading import Environment, RepositoryLoad
from servecore.models.placement import Placement
from servecore.models.plugins import Plugins
from servecore.models.polling import Poller, model_names
from servecore.models.states import Version
from servecore.models.supervisor import Supervisor


class Repository(Supervisor):
    """The models under `path`, each a `NAME/config.pbtxt` and some `NAME/VERSION/` folders.

    With `control="none"` every model is loaded at the start. "poll" also follows changes on disk,
    and "explicit" loads only `load_models`. Entering the repository waits for those first loads;
    one that fails is logged, and shows in `states()`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        cache: Cache | None = None,
        control: Literal["none", "poll", "explicit"] = "none",
        poll_seconds: float = 15,
        load_threads: int = 4,
        load_models: str | Iterable[str] = (),
        agents: Mapping[str, Agent] | None = None,
        backends: Mapping[str, type[Backend]] | None = None,
        backend_config: Mapping[str, Mapping[str, object]] | None = None,
        host_policies: Mapping[str, Mapping[str, Any]] | None = None,
        min_compute_capability: float = 6.0,
    ) -> None:
        super().__init__(load_threads)
        if not isinstance(cache, Cache | None):
            raise TypeError(f"cache must be a servecore.Cache or None, not {type(cache).__name__}")
        if not 0 < poll_seconds < math.inf:
            raise ValueError(f"poll_seconds must be more than 0, not {poll_seconds!r}")
        root = Path(path).absolute()
        names = _first_models(root, control, load_models)
        self._environment = Environment(
            root=root,
            cache=cache,
            plugins=Plugins(agents or {}, backends or {}),
            placement=Placement(host_policies or {}, min_compute_capability),
            backend_config={
                backend: {setting: str(value) for setting, value in settings.items()}
                for backend, settings in (backend_config or {}).items()
            },
        )
        self._poller = None
        if control == "poll":
            self._poller = Poller(root, poll_seconds, self._load_found, self)
            self._first_loads = self._poller.start(names)
        else:
            self._first_loads = [self._load_found(name) for name in names]

    def load(self, name: str, *, config: Mapping[str, Any] | str | None = None) -> Future[None]:
        """Load a model as it is on disk now. `config` (a dict, JSON or pbtxt) replaces its own.

        Unchanged versions are kept, unless nothing at all has changed; then they are loaded again.
        If any version fails, what was being served stays, and the future raises.
        """
        check_name(name)
        parsed = None if config is None else parse_config(config)
        return self._load(RepositoryLoad(self._environment, name, explicit=True, config=parsed))

    def infer(
        self,
        name: str,
        inputs: Inputs,
        *,
        version: Version = None,
        outputs: Names = None,
        parameters: Parameters = None,
    ) -> Outputs:
        """Run a request on a ready version, by default the latest, or answer it from the cache."""
        plain = outputs is None and parameters is None
        options = NO_OPTIONS if plain else options_from(outputs, parameters)
        while True:  # again only if the version is swapped under us
            slot = self._route(name, version)
            found = look_up(slot, inputs, options)
            if isinstance(found, Outputs):
                return found
            if slot.enter():
                try:
                    return found.run()
                finally:
                    slot.leave()

    async def ainfer(
        self,
        name: str,
        inputs: Inputs,
        *,
        version: Version = None,
        outputs: Names = None,
        parameters: Parameters = None,
    ) -> Outputs:
        """As `infer`. A hit is answered on the event loop, and the model runs off it."""
        options = options_from(outputs, parameters)
        while True:
            slot = self._route(name, version)
            found = look_up(slot, inputs, options)
            if isinstance(found, Outputs):
                return found
            if slot.enter():
                try:
                    return await found.async_run()
                finally:
                    slot.leave()

    def acquire(self, name: str, version: Version = None) -> ModelHandle:
        """Hold a ready version, by default the latest, until the handle is released."""
        return ModelHandle(self._enter(name, version))

    def config(self, name: str, version: Version = None) -> Config:
        """Return the config in effect for a ready version, with what its backend filled in."""
        with self.acquire(name, version) as held:
            config: Config = copy.deepcopy(held.model.config)
        return config

    def stop(self) -> None:
        if self._poller:
            self._poller.stop()
        super().stop()

    def close(self, timeout: float | None = 30) -> None:
        super().close(timeout)
        if self._poller:
            self._poller.join(timeout)

    def __enter__(self) -> Self:
        concurrent.futures.wait(self._first_loads)
        return self

    def _load_found(
        self,
        name: str,
        settled: Snapshot | None = None,
        on_rewritten: Callable[[Snapshot], None] | None = None,
    ) -> Future[None]:
        return self._load(
            RepositoryLoad(
                self._environment, name, explicit=False, settled=settled, on_rewritten=on_rewritten
            )
        )

    def _unknown(self, name: str) -> Exception:
        with contextlib.suppress(InvalidRequest, OSError):
            check_name(name)
            if (self._environment.root / name).is_dir():
                return ModelUnavailable(f"model {name!r} is in the repository, but is not loaded")
        return super()._unknown(name)


def _first_models(root: Path, control: str, load_models: str | Iterable[str]) -> list[str]:
    if control not in ("none", "poll", "explicit"):
        raise ValueError(f'control must be "none", "poll" or "explicit", not {control!r}')
    present = model_names(root)
    named = [load_models] if isinstance(load_models, str) else list(load_models)
    if control != "explicit":
        if named:
            raise ValueError(f'load_models needs control="explicit"; "{control}" loads every model')
        return present
    if absent := [name for name in named if name not in (*present, "*")]:
        raise ModelNotFound(f"there is no model named {absent[0]!r} in {root}")
    return present if "*" in named else list(dict.fromkeys(named))

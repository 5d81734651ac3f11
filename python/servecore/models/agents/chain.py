"""Repository agents: code that runs around a model's load and unload."""

import copy
import dataclasses
import logging
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from servecore.errors import ModelUnavailable
from servecore.models.config.types import Config

log = logging.getLogger("servecore")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AgentModel:
    """One load, as one agent sees it. Each of its hooks gets the same object."""

    name: str
    config: Config
    parameters: Mapping[str, str]  # this agent's, from the config
    location: Path  # the model's folder, as the agent before this one left it
    _scratch: list[Path] = dataclasses.field(default_factory=list, repr=False)

    def scratch(self) -> Path:
        """Return a private folder, which lasts until the model is finalised or its load fails."""
        if not self._scratch:
            self._scratch.append(Path(tempfile.mkdtemp(prefix="servecore-agent-")))
        # One level down, since copying a tree onto a folder also copies its permissions.
        folder = self._scratch[0] / self.name
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder


class Agent:
    """Override the hooks that you need. One agent may serve several loads at once."""

    def on_load(self, model: AgentModel) -> str | os.PathLike[str] | None:
        """Return a folder to load instead, or None. Raise to fail the load."""
        return None

    def on_load_complete(self, model: AgentModel) -> None:
        """The model is being served."""

    def on_load_fail(self, model: AgentModel) -> None:
        """The load failed, perhaps in this agent's own `on_load`."""

    def on_unload(self, model: AgentModel) -> None:
        """The last version of this load is about to be finalised."""

    def on_unload_complete(self, model: AgentModel) -> None:
        """It has been finalised."""


class AgentChain:
    """The agents of one load. It ends with `fail`, or when the last version it loaded is closed."""

    def __init__(self) -> None:
        self._seen: list[tuple[str, Agent, AgentModel]] = []
        self._lock = threading.Lock()
        self._completed = False
        self._open = self._unfinished = 0  # versions that have not begun, and not ended, closing

    def load(
        self, name: str, config: Config, location: Path, find_agent: Callable[[str], Agent]
    ) -> Path:
        """Run each `on_load`, and return the location that the last one left."""
        entries = config.get("model_repository_agents", {}).get("agents", [])
        agents = [find_agent(entry.get("name", "")) for entry in entries]
        for entry, agent in zip(entries, agents, strict=True):
            model = AgentModel(
                name=name,
                config=copy.deepcopy(config),
                parameters=dict(entry.get("parameters", {})),
                location=location,
            )
            self._seen.append((entry["name"], agent, model))
            try:
                if (moved := agent.on_load(model)) is not None:
                    location = Path(moved).absolute()
                    if not location.is_dir():
                        raise NotADirectoryError(f"it returned {location}, which is not a folder")
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise ModelUnavailable(f"agent {entry['name']!r} failed: {cause}") from error
        return location

    def fail(self) -> None:
        self._tell("on_load_fail", reversed(self._seen))
        self._remove_scratch()

    def complete(self, versions: int) -> None:
        """The load has put this many versions into service."""
        self._completed, self._open, self._unfinished = True, versions or 1, versions or 1
        self._tell("on_load_complete", reversed(self._seen))
        if versions == 0:
            self.close_version(lambda: None)

    def close_version(self, finalise: Callable[[], None]) -> None:
        """Finalise one version, inside the unload hooks if it is the last."""
        if not self._completed:
            return finalise()
        with self._lock:
            self._open -= 1
            is_last = self._open == 0
        if is_last:
            self._tell("on_unload", self._seen)
        try:
            finalise()
        finally:
            with self._lock:
                self._unfinished -= 1
                is_last = self._unfinished == 0
            if is_last:
                self._tell("on_unload_complete", reversed(self._seen))
                self._remove_scratch()

    def _tell(self, hook: str, agents: Iterable[tuple[str, Agent, AgentModel]]) -> None:
        for name, agent, model in agents:
            try:
                getattr(agent, hook)(model)
            except BaseException:
                log.exception("agent %r failed in %s for model %r", name, hook, model.name)

    def _remove_scratch(self) -> None:
        for _, _, model in self._seen:
            for folder in model._scratch:
                shutil.rmtree(folder, ignore_errors=True)
                if folder.exists():  # it may hold decrypted weights
                    log.error("could not remove %s, a scratch folder of %r", folder, model.name)

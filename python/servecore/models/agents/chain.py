"""Calls the hooks of a model's agents, in order, from its load to its unload."""

import copy
import logging
import shutil
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

from servecore.errors import ModelUnavailable
from servecore.models.agents.base import Agent, AgentModel
from servecore.models.config.types import Config

log = logging.getLogger("servecore")


class AgentChain:
    """The agents of one load.

    `load` is followed by either `fail` or `complete`. After `complete`, the chain lasts until
    `close_version` has been called for every version that the load put into service.
    """

    def __init__(self) -> None:
        self._started: list[tuple[str, Agent, AgentModel]] = []
        self._lock = threading.Lock()
        self._completed = False
        self._open = 0  # versions that have not begun to close
        self._unfinished = 0  # versions that have not finished closing

    def load(
        self, name: str, config: Config, location: Path, find_agent: Callable[[str], Agent]
    ) -> Path:
        """Call each agent's `on_load`, and return the folder that the backend should load."""
        entries = config.get("model_repository_agents", {}).get("agents", [])
        agents = [find_agent(entry.get("name", "")) for entry in entries]
        for entry, agent in zip(entries, agents, strict=True):
            model = AgentModel(
                name=name,
                config=copy.deepcopy(config),
                parameters=dict(entry.get("parameters", {})),
                location=location,
            )
            self._started.append((entry["name"], agent, model))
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
        """Report a failed load to the agents whose `on_load` was called."""
        self._call_hook("on_load_fail", reversed(self._started))
        self._remove_scratch()

    def complete(self, versions: int) -> None:
        """Report that the load has put this many versions into service.

        If it loaded none, because none had changed, the unload hooks run at once.
        """
        self._completed, self._open, self._unfinished = True, versions or 1, versions or 1
        self._call_hook("on_load_complete", reversed(self._started))
        if versions == 0:
            self.close_version(lambda: None)

    def close_version(self, finalise: Callable[[], None]) -> None:
        """Call `finalise` for one version, between the unload hooks if it is the last one."""
        if not self._completed:
            return finalise()
        with self._lock:
            self._open -= 1
            is_last = self._open == 0
        if is_last:
            self._call_hook("on_unload", self._started)
        try:
            finalise()
        finally:
            with self._lock:
                self._unfinished -= 1
                is_last = self._unfinished == 0
            if is_last:
                self._call_hook("on_unload_complete", reversed(self._started))
                self._remove_scratch()

    def _call_hook(self, hook: str, agents: Iterable[tuple[str, Agent, AgentModel]]) -> None:
        for name, agent, model in agents:
            try:
                getattr(agent, hook)(model)
            except BaseException:
                log.exception("agent %r failed in %s for model %r", name, hook, model.name)

    def _remove_scratch(self) -> None:
        for _, _, model in self._started:
            for folder in model._scratch:
                shutil.rmtree(folder, ignore_errors=True)
                if folder.exists():  # Worth an error, since it may hold decrypted weights.
                    log.error("could not remove %s, a scratch folder of %r", folder, model.name)

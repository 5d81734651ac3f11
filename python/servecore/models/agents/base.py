"""The interface that a repository agent implements, and the argument that its hooks receive."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from servecore.models.config.types import Config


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

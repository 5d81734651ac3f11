"""The interface that a repository agent implements, and the argument that its hooks receive."""

import dataclasses
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from servecore.models.config.types import Config


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class AgentModel:
    """A model being loaded, as one agent sees it.

    All of that agent's hooks receive the same object for that load.
    """

    name: str
    config: Config
    parameters: Mapping[str, str]  # this agent's parameters in the config
    location: Path  # the model's folder, or the folder that an earlier agent returned instead
    _scratch: list[Path] = dataclasses.field(default_factory=list, repr=False)

    def scratch(self) -> Path:
        """Return a private temporary folder, the same one on every call.

        The folder is deleted once the model has been finalised, or its load has failed.
        """
        if not self._scratch:
            self._scratch.append(Path(tempfile.mkdtemp(prefix="servecore-agent-")))
        # Return a subfolder. `shutil.copytree` overwrites its destination's permissions, and the
        # parent must stay private.
        folder = self._scratch[0] / self.name
        folder.mkdir(mode=0o700, exist_ok=True)
        return folder


class Agent:
    """Code that runs around a model's load and unload. Override the hooks that you need.

    One agent object may be called for several loads at once, from different threads.
    """

    def on_load(self, model: AgentModel) -> str | os.PathLike[str] | None:
        """Called before the backend loads the model.

        Return a folder to load in place of `model.location`, or None. Raise to fail the load.
        """
        return None

    def on_load_complete(self, model: AgentModel) -> None:
        """Called once the newly loaded versions are being served."""

    def on_load_fail(self, model: AgentModel) -> None:
        """Called if the load fails, even if this agent's own `on_load` is what raised."""

    def on_unload(self, model: AgentModel) -> None:
        """Called just before the last remaining version from this load is finalised."""

    def on_unload_complete(self, model: AgentModel) -> None:
        """Called once every version from this load has been finalised."""

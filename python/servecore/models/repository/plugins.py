"""Finds agents and backends by name."""

import pkgutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from servecore.errors import InvalidConfig
from servecore.models.agents.base import Agent
from servecore.models.backends.base import Backend
from servecore.models.config.types import Config

# These are strings, so that a backend is imported only if a model uses it.
_BUILT_IN = {
    "agents": {"checksum": "servecore.models.agents.checksum:Checksum"},
    "backends": {
        "onnxruntime": "servecore.models.backends.onnx:OnnxBackend",
        "pytorch": "servecore.models.backends.pytorch:PyTorchBackend",
        "python": "servecore.models.backends.python:PythonBackend",
    },
}
_PLATFORMS = {"onnxruntime_onnx": "onnxruntime", "pytorch_libtorch": "pytorch"}
_SUFFIXES = {".onnx": "onnxruntime", ".pt2": "pytorch", ".pt": "pytorch", ".py": "python"}


class Plugins:
    """Looks among those passed to the repository, then the built-in ones, then entry points."""

    def __init__(self, agents: Mapping[str, Agent], backends: Mapping[str, type[Backend]]) -> None:
        self._agents = {name: _as_agent(name, agent) for name, agent in agents.items()}
        self._backends = {name: _as_backend(name, found) for name, found in backends.items()}

    def agent(self, name: str) -> Agent:
        if name not in self._agents:
            self._agents.setdefault(name, _as_agent(name, _discover("agents", name, self._agents)))
        return self._agents[name]

    def backend(self, name: str) -> type[Backend]:
        if name not in self._backends:
            self._backends[name] = _as_backend(name, _discover("backends", name, self._backends))
        return self._backends[name]


def backend_name(config: Config, version_folder: Path) -> str:
    """Return the backend that the config names, or else infer it from the model's file name."""
    if platform := config.get("platform"):
        return str(config.get("backend") or _PLATFORMS.get(platform, platform))
    if "backend" in config:
        return str(config["backend"])
    named = config.get("default_model_filename")
    for suffix, backend in _SUFFIXES.items():
        if named.endswith(suffix) if named else (version_folder / f"model{suffix}").exists():
            return backend
    raise InvalidConfig(
        f"cannot tell which backend runs {version_folder}: it has no model.onnx, model.pt2, "
        "model.pt or model.py, and the config names no backend"
    )


def _discover(kind: str, name: str, known: Mapping[str, object]) -> Any:
    if name in _BUILT_IN[kind]:
        return pkgutil.resolve_name(_BUILT_IN[kind][name])
    from importlib.metadata import entry_points  # slow to import

    installed = entry_points(group=f"servecore.{kind}")
    if name in installed.names:
        return installed[name].load()
    raise InvalidConfig(
        f"{name!r} is not among the {kind} {sorted({*known, *_BUILT_IN[kind], *installed.names})}. "
        f'Pass it in {kind}=, or install it under the entry point group "servecore.{kind}".'
    )


def _as_agent(name: str, found: Any) -> Agent:
    agent = found() if isinstance(found, type) and issubclass(found, Agent) else found
    if not isinstance(agent, Agent):
        raise TypeError(f"the agent {name!r} must be a servecore.Agent, not {found!r}")
    return agent


def _as_backend(name: str, found: Any) -> type[Backend]:
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise TypeError(
            f"the backend {name!r} must subclass servecore.models.Backend; got {found!r}"
        )
    return found

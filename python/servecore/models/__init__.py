"""Loading, swapping and running models."""

from servecore.models.agents.base import Agent, AgentModel
from servecore.models.backends.base import Backend, InstanceSpec
from servecore.models.config import read_config
from servecore.models.config.supported import ConfigWarning
from servecore.models.lifecycle.lifecycle import Lifecycle
from servecore.models.lifecycle.loaded_version import Handle
from servecore.models.lifecycle.states import ModelState, VersionState
from servecore.models.repository.publish import publish
from servecore.models.repository.repository import Repository
from servecore.models.runtime.handle import ModelHandle
from servecore.models.runtime.request import Outputs
from servecore.models.runtime.request_stats import RequestStats

__all__ = [
    "Agent",
    "AgentModel",
    "Backend",
    "ConfigWarning",
    "Handle",
    "InstanceSpec",
    "Lifecycle",
    "ModelHandle",
    "ModelState",
    "Outputs",
    "Repository",
    "RequestStats",
    "VersionState",
    "publish",
    "read_config",
]

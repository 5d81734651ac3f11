"""Loading, swapping and running models."""

from servecore.models.agents import Agent, AgentModel
from servecore.models.backends.base import Backend, InstanceSpec
from servecore.models.config import read_config
from servecore.models.inference import ModelHandle, Outputs
from servecore.models.lifecycle import Lifecycle
from servecore.models.publish import publish
from servecore.models.repository import Repository
from servecore.models.slot import Handle
from servecore.models.states import ModelState, VersionState
from servecore.models.support import ConfigWarning
from servecore.models.tally import RequestStats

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

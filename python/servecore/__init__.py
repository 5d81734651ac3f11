"""The core of an inference server, as a library."""

from servecore.batching.settings import Batching
from servecore.cache import (
    AuditWarning,
    Cache,
    CacheInfo,
    Disk,
    DiskStats,
    Key,
    Redis,
    RemoteStats,
    Stats,
)
from servecore.cache.fingerprint.reader import fingerprint
from servecore.errors import (
    CudaError,
    DeadlineExceeded,
    DiskError,
    Error,
    InferenceError,
    InvalidConfig,
    InvalidRequest,
    ModelNotFound,
    ModelUnavailable,
    QueueFull,
    StreamLost,
)
from servecore.models import Agent, ConfigWarning, Lifecycle, ModelState, Repository, publish
from servecore.values import register_node

__version__ = "0.1.0"

__all__ = [
    "Agent",
    "AuditWarning",
    "Batching",
    "Cache",
    "CacheInfo",
    "ConfigWarning",
    "CudaError",
    "DeadlineExceeded",
    "Disk",
    "DiskError",
    "DiskStats",
    "Error",
    "InferenceError",
    "InvalidConfig",
    "InvalidRequest",
    "Key",
    "Lifecycle",
    "ModelNotFound",
    "ModelState",
    "ModelUnavailable",
    "QueueFull",
    "Redis",
    "RemoteStats",
    "Repository",
    "Stats",
    "StreamLost",
    "fingerprint",
    "publish",
    "register_node",
]

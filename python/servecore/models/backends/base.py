"""The contract between the repository and a backend."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

from servecore.models.config.types import Config

Tensors = dict[str, Any]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class InstanceSpec:
    """What one instance of one version is to load."""

    name: str
    version: int
    instance_name: str
    location: Path  # the model's folder, after the last agent
    file: Path  # in the version's folder; it exists, unless the backend has no `filenames`
    config: Config  # this instance's own copy
    settings: Mapping[str, str]  # the repository's `backend_config` for this backend
    gpu: int | None  # the CUDA device, or None for the CPU


class Backend(abc.ABC):
    """One loaded instance of a model. Making it loads the model, and it runs one request at a time.

    `config` starts as the spec's. A backend that can tell the model's inputs, outputs or
    `max_batch_size` fills in those that are missing.
    """

    filenames: ClassVar[tuple[str, ...]] = ()  # tried in order, unless the config names one
    takes_device_tensors = False  # if not, a request's CUDA tensors arrive as NumPy arrays

    def __init__(self, spec: InstanceSpec) -> None:
        self.config = spec.config

    @classmethod
    def prefers_gpu(cls) -> bool:
        """Whether an instance of KIND_AUTO should go on a GPU, if there is one."""
        return False

    @abc.abstractmethod
    def infer(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        """Return NumPy arrays or CUDA tensors that the caller may keep; leave the inputs unchanged.

        Inputs fit the config; strings are object arrays of bytes. CUDA tensors, in and out, are
        ordered on their library's current stream. `outputs` names what is wanted, and is empty
        only if the config declares none and all are wanted.
        """

    def close(self) -> None:  # noqa: B027
        """Release the model. Called once, after the last request."""

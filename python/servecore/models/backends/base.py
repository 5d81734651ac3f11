"""The contract between the repository and a backend."""

import abc
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from servecore.models.backends.calls import Caller
from servecore.models.config.types import Config

Tensors = dict[str, Any]


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class InstanceSpec:
    """Everything that a backend needs to load one instance of one version of a model."""

    name: str
    version: int
    instance_name: str
    location: Path  # the model's folder, or the folder that an agent returned instead
    file: Path  # the model file; known to exist unless the backend has no `filenames`
    config: Config  # this instance's own copy
    settings: Mapping[str, str]  # the repository's `backend_config` for this backend
    gpu: int | None  # the CUDA device, or None for the CPU
    keeps_devices: bool = False  # for KIND_MODEL, where the model chooses them and `gpu` is None
    auto_complete_config: bool = True  # False if the model's code must not add to the config


class Backend(abc.ABC):
    """One loaded instance of a model. The constructor loads the model.

    An instance is given one request at a time. With `dynamic_batching`, that may be several
    callers' requests, joined along the batch axis. `self.config` starts as `spec.config`. If the
    model file declares inputs, outputs or a `max_batch_size` that the config lacks, the constructor
    may add them.
    """

    filenames: ClassVar[tuple[str, ...]] = ()  # tried in order, unless the config names a file
    is_self_contained: ClassVar[bool] = False  # its models read nothing outside their folders
    _leaves_cycles: ClassVar[bool] = True  # only a garbage collection may free a closed model
    takes_device_tensors = False  # if False, CUDA inputs are copied to NumPy arrays first
    _takes_every_gpu: ClassVar[bool] = True  # with KIND_AUTO; or else only the first

    def __init__(self, spec: InstanceSpec) -> None:
        self.config = spec.config

    @classmethod
    def prefers_gpu(cls) -> bool:
        """Whether an instance of KIND_AUTO should go on a GPU, if there is one."""
        return False

    @classmethod
    def _may_keep_gpu(cls) -> bool:
        """Whether KIND_MODEL could load a model onto a GPU here."""
        return False

    @abc.abstractmethod
    def infer(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        """Run one request, and return its outputs as NumPy arrays or CUDA tensors.

        The inputs have been checked against the config, and must not be modified. String inputs are
        object arrays of bytes. The caller keeps the outputs, so their memory must not be reused.
        Work on CUDA inputs and outputs is ordered on their library's current stream.

        `outputs` names the outputs to return. It is empty only if the config declares no outputs
        and the request names none; then return them all.
        """

    def close(self) -> None:  # noqa: B027
        """Release the model. Called once, after the last request."""


class Request(NamedTuple):
    """The arguments of `Backend.infer`, and the size of the batch axis if there is one."""

    inputs: Tensors
    outputs: Sequence[str]
    parameters: Mapping[str, Any]
    rows: int | None = None
    caller: Caller | None = None  # the same for a whole batch


class BatchBackend(Backend):
    """A backend that is given the requests of a batch as they are, and not joined."""

    @abc.abstractmethod
    def _infer_batch(self, requests: list[Request]) -> list[Tensors | Exception]:
        """Return each request's outputs, or its error."""

    def infer(
        self, inputs: Tensors, outputs: Sequence[str], parameters: Mapping[str, Any]
    ) -> Tensors:
        (result,) = self._infer_batch([Request(inputs, outputs, parameters)])
        if isinstance(result, Exception):
            raise result
        return result

    def _stack(self) -> str:
        """Format the model's calls in progress, if they are not on the thread that called it."""
        return ""

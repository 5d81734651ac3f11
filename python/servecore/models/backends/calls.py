"""How a backend's model calls the other models of its repository."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol


class Call(NamedTuple):
    model: str
    version: int  # -1 for the latest
    inputs: Mapping[str, Any]
    outputs: Sequence[str]
    parameters: Mapping[str, Any]
    timeout_us: int


class Caller(Protocol):
    """Makes the calls of one batch, from any thread. A call that fails raises `sc.Error`."""

    def run(self, call: Call) -> Mapping[str, Any]: ...

    async def async_run(self, call: Call) -> Mapping[str, Any]:
        """Requires: the inputs will not change."""

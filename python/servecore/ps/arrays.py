"""Checks of ids and gradients, and their division among the shards."""

import dataclasses
from typing import Any

import numpy as np

from servecore import _core, artifacts
from servecore.errors import InvalidRequest
from servecore.extras import imported
from servecore.ps.specs import Array


def as_array(value: Any, what: str) -> Array:
    """Return a contiguous, aligned array, which may share the caller's memory."""
    if type(value) is np.ndarray and value.flags.carray and value.dtype.isnative:
        return value
    torch = imported("torch")
    try:
        is_tensor = isinstance(value, np.ndarray) or (torch and isinstance(value, torch.Tensor))
        return np.require(artifacts.to_array(value) if is_tensor else value, None, ["C", "A", "E"])
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidRequest(f"cannot read {what}: {error}") from error


def as_ids(value: Any) -> Array:
    ids = as_array(value, "the ids")
    if ids.dtype.kind not in "iu" and ids.size:
        raise InvalidRequest(f"ids must be integers that fit in int64, not {ids.dtype}")
    if ids.dtype.kind == "u" and ids.max(initial=0) >= 2**63:
        raise InvalidRequest(f"the id {ids.max()} does not fit in int64. Use ids.view(np.int64).")
    return ids.astype(np.int64, copy=False)


def check_form(array: Array, shape: tuple[int, ...], dtype: Any, name: str) -> None:
    if array.shape != shape:
        raise InvalidRequest(f"the gradient of {name!r} has shape {array.shape}, and needs {shape}")
    if array.dtype != dtype:
        raise InvalidRequest(f"the gradient of {name!r} is {array.dtype}, and must be {dtype}")


def check_finite(array: Array, what: str) -> None:
    if not _core.all_finite(array):
        raise InvalidRequest(f"{what} has a NaN or an infinity")


@dataclasses.dataclass(frozen=True, slots=True)
class Routing:
    """A batch of ids with its repeats dropped, in order of shard."""

    ids: Array
    bounds: list[int]
    places: Array  # of each of the batch's ids, in `ids`

    @classmethod
    def of(cls, ids: Array, shards: int) -> "Routing":
        return cls(*_core.route_ids(ids, shards))

    def run(self, shard: int) -> slice:
        return slice(self.bounds[shard], self.bounds[shard + 1])

    def holders(self) -> list[int]:
        return [i for i in range(len(self.bounds) - 1) if self.bounds[i] < self.bounds[i + 1]]

    def sum(self, rows: Array) -> Array:
        """Return one row for each distinct id, adding repeats in their order."""
        return _core.sum_rows(rows, self.places, len(self.ids), rows.shape[-1])


def joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts)

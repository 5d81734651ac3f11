"""A pushed gradient: checked, copied from the caller's memory, and ready to split by shard."""

from typing import Any, Self, TypeAlias

import numpy as np

from servecore.ps import arrays
from servecore.ps.messages import Gradient
from servecore.ps.optimizers import Adam
from servecore.ps.specs import Array, DenseSpec, TableSpec


def _checked(value: Any, shape: tuple[int, ...], dtype: str, name: str) -> Array:
    array = arrays.as_array(value, f"the gradient of {name!r}")
    arrays.check_shape_and_dtype(array, shape, dtype, name)
    return array


class DenseGradient:
    def __init__(self, spec: DenseSpec, shards: int, values: Any) -> None:
        self.spec, self._shards = spec, shards
        self._values = _checked(values, spec.shape, spec.dtype, spec.name).copy()
        arrays.check_finite(self._values, f"the gradient of {spec.name!r}")

    def plus(self, other: Any) -> Self:
        with np.errstate(over="ignore"):
            return type(self)(self.spec, self._shards, np.asarray(self._values + other._values))

    def by_shard(self) -> dict[int, Gradient]:
        flat = self._values.reshape(-1)
        return {
            shard: (None, flat[piece]) for shard, piece in self.spec.pieces(self._shards).items()
        }


class TableGradient:
    def __init__(self, spec: TableSpec, shards: int, ids: Any, rows: Any) -> None:
        self.spec, self._shards = spec, shards
        ids = arrays.as_ids(ids)
        rows = _checked(rows, (*ids.shape, spec.dim), "float32", spec.name)
        routing = arrays.Routing.of(ids, shards)
        self._parts = [(routing, routing.sum(rows))]
        arrays.check_finite(self._parts[0][1], f"the gradient of {spec.name!r}")

    def plus(self, other: Any) -> Self:
        """Absorb `other`. Summing is left to `by_shard`, so many pushes are merged only once."""
        self._parts += other._parts
        return self

    def by_shard(self) -> dict[int, Gradient]:
        routing, rows = self._parts[0]
        if len(self._parts) > 1:
            ids = arrays.concatenate([routing.ids for routing, _ in self._parts])
            routing = arrays.Routing.of(ids, self._shards)
            rows = routing.sum(arrays.concatenate([rows for _, rows in self._parts]))
        # Adam's bias correction depends on the number of updates, so every shard must count this
        # one, even if none of its rows has a gradient.
        shards = range(self._shards) if isinstance(self.spec.optimizer, Adam) else routing.shards()
        return {i: (routing.ids[routing.slice_for(i)], rows[routing.slice_for(i)]) for i in shards}


Gradients: TypeAlias = DenseGradient | TableGradient

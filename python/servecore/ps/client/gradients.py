"""A trainer's own checked copy of a gradient, ready to be divided among the shards."""

from typing import Any, Self, TypeAlias

import numpy as np

from servecore.ps import arrays
from servecore.ps.messages import Gradient
from servecore.ps.optimizers import Adam
from servecore.ps.specs import Array, DenseSpec, TableSpec


def _checked(value: Any, shape: tuple[int, ...], dtype: str, name: str) -> Array:
    array = arrays.as_array(value, f"the gradient of {name!r}")
    arrays.check_form(array, shape, dtype, name)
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
        return {shard: (None, flat[run]) for shard, run in self.spec.pieces(self._shards).items()}


class TableGradient:
    def __init__(self, spec: TableSpec, shards: int, ids: Any, rows: Any) -> None:
        self.spec, self._shards = spec, shards
        ids = arrays.as_ids(ids)
        rows = _checked(rows, (*ids.shape, spec.dim), "float32", spec.name)
        routing = arrays.Routing.of(ids, shards)
        self._parts = [(routing, routing.sum(rows))]
        arrays.check_finite(self._parts[0][1], f"the gradient of {spec.name!r}")

    def plus(self, other: Any) -> Self:
        """Adding is left to `by_shard`, so that many small pushes cost no more than one."""
        self._parts += other._parts
        return self

    def by_shard(self) -> dict[int, Gradient]:
        routing, rows = self._parts[0]
        if len(self._parts) > 1:
            ids = arrays.joined([routing.ids for routing, _ in self._parts])
            routing = arrays.Routing.of(ids, self._shards)
            rows = routing.sum(arrays.joined([rows for _, rows in self._parts]))
        # Adam's correction depends on the count of updates, which every shard must share.
        shards = range(self._shards) if isinstance(self.spec.optimizer, Adam) else routing.holders()
        return {i: (routing.ids[routing.run(i)], rows[routing.run(i)]) for i in shards}


Gradients: TypeAlias = DenseGradient | TableGradient

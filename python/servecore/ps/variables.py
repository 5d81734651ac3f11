"""A shard's part of each variable: its weights and optimizer state.

Nothing here locks. Once a variable belongs to a shard, callers must hold that shard's lock.
"""

from typing import TypeAlias

import numpy as np

from servecore import _core
from servecore.errors import InvalidRequest
from servecore.ps import arrays
from servecore.ps.messages import Cursor, Gradient
from servecore.ps.optimizers import rule_of
from servecore.ps.specs import Array, DenseSpec, TableSpec


class DensePiece:
    """One shard's slice of a flattened dense tensor. `values` has a row for each part."""

    def __init__(self, spec: DenseSpec, bounds: slice, digest: str = "") -> None:
        self.spec, self.start = spec, bounds.start
        self.digest = digest  # of the declared init; empty if it was restored without a declaration
        self.values = np.zeros((spec.parts, bounds.stop - bounds.start), spec.dtype)
        self.updates = 0

    def check(self, gradient: Gradient) -> None:
        arrays.check_shape_and_dtype(
            gradient[1], self.values.shape[1:], self.values.dtype, self.spec.name
        )
        arrays.check_finite(gradient[1], f"the gradient of {self.spec.name!r}")

    def apply(self, gradients: list[Gradient], participants: int, step: int) -> None:
        """Update the weights with the sum of the gradients divided by `participants`.

        The gradients' arrays may be overwritten.
        """
        mean = gradients[0][1]
        for _, values in gradients[1:]:
            mean += values
        if participants > 1:
            mean /= participants
        self.updates += 1
        rule = rule_of(self.spec.optimizer, step=step, update=self.updates, is_sparse=False)
        _core.optimize(rule, self.values, mean)

    def pull(self, ids: Array | None, create: bool) -> Array:
        weights: Array = self.values[0].copy()
        return weights


class TableRows:
    """The rows of an embedding table that one shard holds."""

    def __init__(self, spec: TableSpec, restore_task: int = 0) -> None:
        self.spec, self._restore_task = spec, restore_task
        self.rows = _core.EmbeddingTable(spec.dim, spec.parts - 1, spec.seed, spec.scale)
        self.updates = 0

    def check(self, gradient: Gradient) -> None:
        ids, values = gradient
        if ids is None or ids.dtype != np.int64 or ids.ndim != 1:
            raise InvalidRequest(f"the gradient of {self.spec.name!r} needs a vector of int64 ids")
        arrays.check_shape_and_dtype(values, (len(ids), self.spec.dim), "float32", self.spec.name)
        arrays.check_finite(values, f"the gradient of {self.spec.name!r}")

    def apply(self, gradients: list[Gradient], participants: int, step: int) -> None:
        """Update the rows with the sum of the gradients divided by `participants`.

        The gradients' arrays may be overwritten. Requires: no gradient repeats an id.
        """
        ids = arrays.concatenate([ids for ids, _ in gradients if ids is not None])
        mean = arrays.concatenate([values for _, values in gradients])
        if len(gradients) > 1:
            routing = arrays.Routing.of(ids, 1)
            ids, mean = routing.ids, routing.sum(mean)
        if participants > 1:
            mean /= participants
        self.updates += 1
        rule = rule_of(self.spec.optimizer, step=step, update=self.updates, is_sparse=True)
        self.rows.update(ids, rule, mean)

    def pull(self, ids: Array | None, create: bool) -> Array:
        """Return the rows of `ids`. A new id's initial row is stored only if `create` is set."""
        if ids is None:
            raise InvalidRequest(f"{self.spec.name!r} is a table, so a pull needs ids")
        return self.rows.gather(ids, 0, create)

    def changes(self, cursor: Cursor | None) -> tuple[Cursor, Array, Array]:
        """Return a new cursor, and the ids and rows that were updated since `cursor`.

        A cursor from before the last restore counts as no cursor.
        """
        since = cursor[1] if cursor and cursor[0] == self._restore_task else 0
        ids = self.rows.changed_since(since)
        return (self._restore_task, self.rows.clock), ids, self.rows.gather(ids, 0, False)


Variable: TypeAlias = DensePiece | TableRows

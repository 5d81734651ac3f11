"""A shard's part of each variable. The shard's lock is held around every method."""

from typing import TypeAlias

import numpy as np

from servecore import _core
from servecore.errors import InvalidRequest
from servecore.ps import arrays
from servecore.ps.messages import Cursor, Gradient
from servecore.ps.optimizers import rule_of
from servecore.ps.specs import Array, DenseSpec, TableSpec


class DensePiece:
    def __init__(self, spec: DenseSpec, run: slice, digest: str = "") -> None:
        self.spec, self.start = spec, run.start
        self.digest = digest  # empty if the values came from a checkpoint alone
        self.values = np.zeros((spec.parts, run.stop - run.start), spec.dtype)
        self.updates = 0

    def check(self, gradient: Gradient) -> None:
        arrays.check_form(gradient[1], self.values.shape[1:], self.values.dtype, self.spec.name)
        arrays.check_finite(gradient[1], f"the gradient of {self.spec.name!r}")

    def apply(self, gradients: list[Gradient], participants: int, step: int) -> None:
        """Uses up the gradients."""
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
    def __init__(self, spec: TableSpec, made_by: int = 0) -> None:
        self.spec, self._made_by = spec, made_by
        self.rows = _core.Table(spec.dim, spec.parts - 1, spec.seed, spec.scale)
        self.updates = 0

    def check(self, gradient: Gradient) -> None:
        ids, values = gradient
        if ids is None or ids.dtype != np.int64 or ids.ndim != 1:
            raise InvalidRequest(f"the gradient of {self.spec.name!r} needs a vector of int64 ids")
        arrays.check_form(values, (len(ids), self.spec.dim), "float32", self.spec.name)
        arrays.check_finite(values, f"the gradient of {self.spec.name!r}")

    def apply(self, gradients: list[Gradient], participants: int, step: int) -> None:
        """Uses up the gradients. Requires: no id is twice in one of them."""
        ids = arrays.joined([ids for ids, _ in gradients if ids is not None])
        mean = arrays.joined([values for _, values in gradients])
        if len(gradients) > 1:
            routing = arrays.Routing.of(ids, 1)
            ids, mean = routing.ids, routing.sum(mean)
        if participants > 1:
            mean /= participants
        self.updates += 1
        rule = rule_of(self.spec.optimizer, step=step, update=self.updates, is_sparse=True)
        self.rows.update(ids, rule, mean)

    def pull(self, ids: Array | None, create: bool) -> Array:
        if ids is None:
            raise InvalidRequest(f"{self.spec.name!r} is a table, so a pull needs ids")
        return self.rows.gather(ids, 0, create)

    def changes(self, cursor: Cursor | None) -> tuple[Cursor, Array, Array]:
        since = cursor[1] if cursor and cursor[0] == self._made_by else 0
        ids = self.rows.changed_since(since)
        return (self._made_by, self.rows.clock), ids, self.rows.gather(ids, 0, False)


Variable: TypeAlias = DensePiece | TableRows

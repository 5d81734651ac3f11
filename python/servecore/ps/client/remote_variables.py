"""What a client holds of a variable."""

import dataclasses
import threading
from concurrent.futures import Future
from functools import partial
from typing import Any

import numpy as np

from servecore.ps import arrays
from servecore.ps import messages as m
from servecore.ps.client.gradients import DenseGradient, TableGradient
from servecore.ps.client.trainer import Trainer
from servecore.ps.specs import Array, DenseSpec, TableSpec


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class Changes:
    """Rows that have been updated. With `reset`, every other row has its initial value."""

    ids: Array  # in ascending order
    rows: Array
    reset: bool  # on the first call, and after a restore


class Dense:
    """A dense tensor on the shards, from `Client.dense`."""

    def __init__(self, trainer: Trainer, spec: DenseSpec) -> None:
        self._trainer, self._shards, self._spec = trainer, trainer.shards, spec

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def shape(self) -> tuple[int, ...]:
        return self._spec.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(self._spec.dtype)

    def pull(self, *, barrier: bool = True) -> Array:
        """Return the weights. With `barrier=False`, do not wait for a step that has begun."""
        if barrier:
            self._trainer.before_reading()
        holders = list(self._spec.pieces(len(self._shards.all)))
        readings = self._shards.read(holders, lambda _, news: m.Pull(news, self.name))
        return arrays.joined([reading.value for reading in readings]).reshape(self.shape)

    def push(self, gradient: Any) -> None:
        self._trainer.push(DenseGradient(self._spec, len(self._shards.all), gradient))


class Table:
    """An embedding table on the shards, from `Client.table`."""

    def __init__(self, trainer: Trainer, spec: TableSpec) -> None:
        self._trainer, self._shards, self._spec = trainer, trainer.shards, spec
        self._cursors: list[m.Cursor | None] = [None for _ in self._shards.all]
        self._cursors_lock = threading.Lock()

    @property
    def name(self) -> str:
        return self._spec.name

    @property
    def dim(self) -> int:
        return self._spec.dim

    def pull(self, ids: Any, *, barrier: bool = True) -> Array:
        """Return a row for each id. With `barrier=False`, do not wait for a step that has begun."""
        ids = arrays.as_ids(ids)
        if barrier:
            self._trainer.before_reading()
        return self._fetch(arrays.Routing.of(ids, len(self._shards.all)), ids.shape)

    def prefetch(self, ids: Any) -> Future[Array]:
        """Start a pull. In sync mode its rows are those of the last step, even after another."""
        ids = arrays.as_ids(ids)
        routing = arrays.Routing.of(ids, len(self._shards.all))
        return self._trainer.prefetch(partial(self._fetch, routing, ids.shape))

    def push(self, ids: Any, gradients: Any) -> None:
        """Give a gradient for each id. Those of a repeated id are summed."""
        self._trainer.push(TableGradient(self._spec, len(self._shards.all), ids, gradients))

    def changes(self) -> Changes:
        """Return the rows that were updated since this object last asked."""
        with self._cursors_lock:
            before = self._cursors
            readings = self._shards.read(
                self._shards.all, lambda shard, news: m.PullChanges(news, self.name, before[shard])
            )
            cursors, ids, rows = zip(*(reading.value for reading in readings), strict=True)
            self._cursors = list(cursors)
        order = np.argsort(all_ids := np.concatenate(ids))
        reset = before[0] is None or before[0][0] != cursors[0][0]
        return Changes(ids=all_ids[order], rows=np.concatenate(rows)[order], reset=reset)

    def ids(self) -> Array:
        """Return the id of every row that a trainer has used, in ascending order."""
        readings = self._shards.read(self._shards.all, lambda _, news: m.ListIds(news, self.name))
        return np.sort(np.concatenate([reading.value for reading in readings]))

    def _fetch(self, routing: arrays.Routing, shape: tuple[int, ...]) -> Array:
        name, create = self._spec.name, self._trainer.is_training
        readings = self._shards.read(
            routing.holders() or [m.LEADER],
            lambda shard, news: m.Pull(news, name, routing.ids[routing.run(shard)], create),
        )
        rows = arrays.joined([reading.value for reading in readings])
        return rows.take(routing.places, axis=0).reshape(*shape, self._spec.dim)

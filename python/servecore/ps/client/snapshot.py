"""Writes the weights of one step to a file, a page at a time, so a table need not fit in memory."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from servecore import artifacts, rpc
from servecore.errors import InvalidRequest
from servecore.ps import arrays
from servecore.ps import messages as m
from servecore.ps.checkpoint.files import pages
from servecore.ps.client.shards import Question, Shards
from servecore.ps.specs import Array, DenseSpec, Spec, TableSpec


def declared(shards: Shards) -> dict[str, Spec]:
    """Return the variables that every shard has."""
    readings = shards.read(shards.all, lambda _, news: m.ListVariables(news))
    names = [{spec.name for spec in reading.value} for reading in readings]
    return {spec.name: spec for spec in readings[0].value if all(spec.name in n for n in names)}


def write_weights(shards: Shards, timeout: float, path: Path) -> None:
    with shards.held(timeout) as decision:
        artifacts.save_streams(_Snapshot(shards, decision.tick).streams(), path)


class _Snapshot:
    def __init__(self, shards: Shards, tick: int) -> None:
        self._shards, self._tick = shards, tick

    def streams(self) -> dict[str, artifacts.Stream]:
        streams, specs = {}, declared(self._shards)
        if not specs:
            raise InvalidRequest("there is nothing to publish, since no variable has been declared")
        for name, spec in specs.items():
            if name == "__metadata__" or (isinstance(spec, TableSpec) and f"{name}.ids" in specs):
                raise InvalidRequest(f"cannot publish {name!r}: a name that it needs is taken")
            if isinstance(spec, DenseSpec):
                streams[name] = artifacts.Stream(
                    np.dtype(spec.dtype), spec.shape, self._dense(spec)
                )
                continue
            ids = self._ids(name)
            streams[f"{name}.ids"] = artifacts.Stream(ids.dtype, ids.shape, [ids])
            shape = len(ids), spec.dim
            streams[name] = artifacts.Stream(np.dtype(np.float32), shape, self._table(spec, ids))
        return streams

    def _ids(self, name: str) -> Array:
        return np.sort(self._read(self._shards.all, lambda _, news: m.ListIds(news, name)))

    def _dense(self, spec: DenseSpec) -> Iterator[Array]:
        for shard in spec.pieces(len(self._shards.all)):
            yield self._read([shard], lambda _, news: m.Pull(news, spec.name))

    def _table(self, spec: TableSpec, ids: Array) -> Iterator[Array]:
        for page in pages(len(ids), spec.dim):
            yield self._rows(spec.name, arrays.Routing.of(ids[page], len(self._shards.all)))

    def _rows(self, name: str, routing: arrays.Routing) -> Array:
        return self._read(
            routing.holders(), lambda i, news: m.Pull(news, name, routing.ids[routing.run(i)])
        )[routing.places]

    def _read(self, holders: Sequence[int], question: Question) -> Array:
        readings = self._shards.read_once(holders, question)
        if any(reading.tick != self._tick for reading in readings):
            raise rpc.Timeout(
                "training went on before publish() had read it all. Raise its timeout."
            )
        return arrays.joined([reading.value for reading in readings])

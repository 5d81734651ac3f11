"""Runs a job's shards and trainers on a Ray cluster, and restarts it after a failure."""

import ipaddress
import logging
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

from servecore import rpc
from servecore.errors import InvalidRequest
from servecore.extras import require
from servecore.ps.client.client import Client
from servecore.ps.errors import BadCheckpoint
from servecore.ps.server.server import MAX_TRAINERS, Server
from servecore.ps.settings import integer
from servecore.rpc import checks

__all__ = ["run"]

_ray = require("ray", extra="ray")
_Result = TypeVar("_Result")
_log = logging.getLogger("servecore.ps")


def run(
    train: Callable[[Client], _Result],
    *,
    trainers: int,
    shards: int = 1,
    mode: Literal["sync", "async"] = "sync",
    checkpoints: str | os.PathLike[str] | None = None,
    max_restarts: int = 3,
    trainer_resources: Mapping[str, float] | None = None,
    shard_resources: Mapping[str, float] | None = None,
    insecure: bool = False,
    timeout: float = 300.0,
) -> list[_Result]:
    """Call `train(client)` in each trainer, and return the results by rank.

    Each attempt starts from the latest checkpoint, if there is one. Resources are Ray's, by default
    {"CPU": 1}. The traffic is encrypted with new keys, unless `insecure` is set.
    """
    trainers, shards = (
        integer("trainers", trainers, highest=MAX_TRAINERS),
        integer("shards", shards),
    )
    restarts, timeout = (
        integer("max_restarts", max_restarts, lowest=0),
        checks.seconds("timeout", timeout),
    )
    folder = None if checkpoints is None else os.path.abspath(checkpoints)
    for_shards: dict[str, Any] = {"trainers": trainers, "mode": mode, "checkpoints": folder}
    for_trainers: dict[str, Any] = {"timeout": timeout}
    if insecure:
        for_shards["insecure"] = True
    else:
        theirs, ours = rpc.Keys.generate(), rpc.Keys.generate()
        for_shards |= {"keys": theirs, "allowed": [ours.public]}
        for_trainers |= {"keys": ours, "server_key": theirs.public}

    bundles = [dict(shard_resources or {"CPU": 1})] * shards
    bundles += [dict(trainer_resources or {"CPU": 1})] * trainers
    while True:
        try:
            return _attempt(train, bundles, shards, for_shards, for_trainers)
        except _ray.exceptions.RayError as error:
            if not restarts or isinstance(error, InvalidRequest | BadCheckpoint):  # It would recur.
                raise
            _log.warning("restarting the job, with %d restarts left: %s", restarts - 1, error)
            restarts -= 1


def _attempt(
    train: Callable[[Client], Any],
    bundles: list[dict[str, float]],
    shards: int,
    for_shards: dict[str, Any],
    for_trainers: dict[str, Any],
) -> list[Any]:
    timeout, actors = for_trainers["timeout"], []
    group = _ray.util.placement_group(bundles, strategy="SPREAD")
    try:
        if not _ray.wait([group.ready()], timeout=timeout)[0]:
            raise rpc.Timeout(f"the cluster had no room for {bundles} within {timeout:g} s")
        actors += [_place(group, index, bundle) for index, bundle in enumerate(bundles)]
        addresses = _ray.get(
            [a.listen.remote(for_shards) for a in actors[:shards]], timeout=timeout
        )
        resumes = for_shards["checkpoints"] is not None
        results = [
            actor.train.remote(train, addresses, resumes, for_trainers | {"rank": rank})
            for rank, actor in enumerate(actors[shards:])
        ]
        running = [*results, *(actor.serve.remote() for actor in actors[:shards])]
        while not set(results).isdisjoint(running):
            done, running = _ray.wait(running)
            _ray.get(done)
        return list(_ray.get(results))
    finally:
        for actor in actors:
            _ray.kill(actor)
        _ray.util.remove_placement_group(group)


def _place(group: Any, index: int, bundle: dict[str, float]) -> Any:
    others = dict(bundle)
    strategy = _ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
    return (
        _ray.remote(_Worker)
        .options(
            num_cpus=others.pop("CPU", 0),
            num_gpus=others.pop("GPU", 0),
            memory=others.pop("memory", None),
            resources=others,
            scheduling_strategy=strategy,
        )
        .remote()
    )


class _Worker:
    """An actor that is either a shard or a trainer."""

    def listen(self, options: dict[str, Any]) -> str:
        ip = ipaddress.ip_address(_ray.util.get_node_ip_address())
        self._server = Server(f"tcp://{f'[{ip}]' if ip.version == 6 else ip}:0", **options).start()
        return self._server.address

    def serve(self) -> None:
        self._server.wait()

    def train(
        self,
        train: Callable[[Client], Any],
        addresses: list[str],
        resumes: bool,
        options: dict[str, Any],
    ) -> Any:
        client = Client(addresses, **options)
        if resumes and client.checkpoints():
            client.restore()
        # It stays open after an error, so that the error gets to the driver before the others'.
        result = train(client)
        client.close()
        return result

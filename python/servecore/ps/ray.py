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
    """Call `train(client)` in each trainer, and return the results in rank order.

    Each attempt starts from the latest checkpoint, if there is one. `trainer_resources` and
    `shard_resources` are Ray resources for each process, by default {"CPU": 1}. Traffic is
    encrypted with keys generated for the job, unless `insecure` is set.
    """
    trainers = integer("trainers", trainers, highest=MAX_TRAINERS)
    shards = integer("shards", shards)
    restarts = integer("max_restarts", max_restarts, lowest=0)
    timeout = checks.seconds("timeout", timeout)
    folder = None if checkpoints is None else os.path.abspath(checkpoints)
    shard_options: dict[str, Any] = {"trainers": trainers, "mode": mode, "checkpoints": folder}
    trainer_options: dict[str, Any] = {"timeout": timeout}
    if insecure:
        shard_options["insecure"] = True
    else:
        shard_keys, trainer_keys = rpc.Keys.generate(), rpc.Keys.generate()
        shard_options |= {"keys": shard_keys, "allowed": [trainer_keys.public]}
        trainer_options |= {"keys": trainer_keys, "server_key": shard_keys.public}

    bundles = [dict(shard_resources or {"CPU": 1})] * shards
    bundles += [dict(trainer_resources or {"CPU": 1})] * trainers
    while True:
        try:
            return _attempt(train, bundles, shards, shard_options, trainer_options)
        except _ray.exceptions.RayError as error:
            # A restart would only repeat a caller's mistake or a bad checkpoint.
            if not restarts or isinstance(error, InvalidRequest | BadCheckpoint):
                raise
            _log.warning("restarting the job, with %d restarts left: %s", restarts - 1, error)
            restarts -= 1


def _attempt(
    train: Callable[[Client], Any],
    bundles: list[dict[str, float]],
    shards: int,
    shard_options: dict[str, Any],
    trainer_options: dict[str, Any],
) -> list[Any]:
    timeout, actors = trainer_options["timeout"], []
    group = _ray.util.placement_group(bundles, strategy="SPREAD")
    try:
        if not _ray.wait([group.ready()], timeout=timeout)[0]:
            raise rpc.Timeout(f"the cluster had no room for {bundles} within {timeout:g} s")
        actors += [_start_actor(group, index, bundle) for index, bundle in enumerate(bundles)]
        addresses = _ray.get(
            [a.listen.remote(shard_options) for a in actors[:shards]], timeout=timeout
        )
        resumes = shard_options["checkpoints"] is not None
        results = [
            actor.train.remote(train, addresses, resumes, trainer_options | {"rank": rank})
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


def _start_actor(group: Any, index: int, bundle: dict[str, float]) -> Any:
    resources = dict(bundle)
    strategy = _ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group, index)
    return (
        _ray.remote(_Worker)
        .options(
            num_cpus=resources.pop("CPU", 0),
            num_gpus=resources.pop("GPU", 0),
            memory=resources.pop("memory", None),
            resources=resources,
            scheduling_strategy=strategy,
        )
        .remote()
    )


class _Worker:
    """A Ray actor that runs either a shard (`listen`, then `serve`) or a trainer (`train`)."""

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
        # If train raises, the client is left open. Closing it would fail the other trainers, and
        # their PeerLost might reach the driver before the error that caused it.
        result = train(client)
        client.close()
        return result

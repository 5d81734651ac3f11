"""One version of a repository's model, ready to run requests."""

import contextlib
import copy
import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from servecore.cache import Cache
from servecore.errors import Error, InferenceError, InvalidConfig
from servecore.models import forks
from servecore.models.agents import AgentChain
from servecore.models.backends.base import Backend, Config, InstanceSpec, Tensors
from servecore.models.instances import Instance, InstancePool
from servecore.models.placement import Place
from servecore.models.signature import Signature
from servecore.models.support import check_supported
from servecore.models.warmup import warmup_inputs


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Blueprint:
    """All that decides what one version answers, and its digest."""

    name: str
    version: int
    location: Path
    config: Config
    backend: type[Backend]
    settings: Mapping[str, str]
    places: list[Place]
    identity: bytes

    def file(self) -> Path:
        folder = self.location / str(self.version)
        named = self.config.get("default_model_filename")
        names = [named] if named else self.backend.filenames
        if named and (Path(named).is_absolute() or ".." in Path(named).parts):
            raise InvalidConfig(f"default_model_filename {named!r} is outside the version's folder")
        for name in names:
            if (folder / name).exists():
                return folder / str(name)
        if names:
            raise InvalidConfig(f"{folder} has no {' or '.join(names)}")
        return folder


class ServedModel:
    def __init__(self, blueprint: Blueprint, cache: Cache | None, chain: AgentChain) -> None:
        """Load and warm up every instance, or close those that were loaded and raise."""
        self.name, self.version = blueprint.name, blueprint.version
        self.identity = blueprint.identity
        self._chain = chain
        Signature(blueprint.config)  # a config's own faults come before a backend's complaints
        with contextlib.ExitStack() as on_failure:
            instances = []
            for place in blueprint.places:
                instances.append(_new_instance(blueprint, place))
                on_failure.callback(instances[-1].close)
            self._instances = InstancePool(instances)
            self.config = copy.deepcopy(instances[0].backend.config)
            check_supported(self.name, self.config)
            self._signature = Signature(self.config)
            self._warm_up(blueprint.location)
            on_failure.pop_all()
        # None once this version's answers must neither be read nor stored.
        self.cache = cache if self.config.get("response_cache", {}).get("enable") else None
        # For `ainfer`. Its threads start on first use, and no other model can take them.
        self._executor = ThreadPoolExecutor(len(instances), "servecore-infer")
        self._pid = os.getpid()

    def submit(self, job: Callable[..., Tensors], *args: Any) -> Future[Tensors]:
        if os.getpid() != self._pid:
            raise forks.lost(f"the threads that run model {self.name!r} for ainfer")
        return self._executor.submit(job, *args)

    def run(self, inputs: object, outputs: Sequence[str], parameters: Mapping[str, Any]) -> Tensors:
        return self._run_on(self._instances, inputs, outputs, parameters)

    def close(self) -> None:
        self._executor.shutdown(wait=False)  # this may be one of its threads
        self._chain.close_version(self._instances.close)

    def _run_on(
        self,
        runner: Instance | InstancePool,
        given: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
    ) -> Tensors:
        inputs, batch = self._signature.check_inputs(given)
        wanted = self._signature.check_wanted(outputs)
        try:
            made = runner.infer(inputs, wanted, dict(parameters))
        except Error:
            raise
        except (Exception, SystemExit) as error:
            raise InferenceError(
                f"version {self.version} of model {self.name!r} failed: "
                f"{type(error).__name__}: {error}"
            ) from error
        return self._signature.check_outputs(made, wanted, batch)

    def _warm_up(self, location: Path) -> None:
        for sample in self.config.get("model_warmup", []):
            try:
                inputs = warmup_inputs(sample, location, batched=self._signature.max_batch_size > 0)
                for instance in self._instances.all:
                    for _ in range(sample.get("count", 1)):
                        self._run_on(instance, inputs, (), {})
            except Exception as error:
                raise InvalidConfig(f"model_warmup {sample.get('name', '')!r}: {error}") from error


def _new_instance(blueprint: Blueprint, place: Place) -> Instance:
    spec = InstanceSpec(
        name=blueprint.name,
        version=blueprint.version,
        instance_name=place.instance_name,
        location=blueprint.location,
        file=blueprint.file(),
        config=copy.deepcopy(blueprint.config),
        settings=dict(blueprint.settings),
        gpu=place.gpu,
    )
    return Instance(blueprint.backend, spec, place.cores)

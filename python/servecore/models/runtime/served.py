"""One version of a repository's model, ready to run requests."""

import abc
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
from servecore.models.agents.chain import AgentChain
from servecore.models.backends.base import Backend, InstanceSpec, Tensors
from servecore.models.config.supported import check_supported
from servecore.models.config.types import Config, is_ensemble
from servecore.models.runtime.instances import Instance, InstancePool
from servecore.models.runtime.placement import Place
from servecore.models.runtime.request_stats import Tally
from servecore.models.runtime.resolved_members import ResolvedMembers
from servecore.models.runtime.signature import Signature
from servecore.models.runtime.warmup import warmup_inputs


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


class Served(abc.ABC):
    """What a request needs of a version, be it a model or an ensemble."""

    name: str
    tally: Tally
    upload: object = None  # the files that it came from, if they are not the repository's
    overridden = False  # it was not loaded as the repository has it

    def __init__(
        self,
        version: int,
        identity: bytes,
        config: Config,
        cache: Cache | None,
        chain: AgentChain,
        *,
        threads: int,
    ) -> None:
        self.version, self.identity, self.config = version, identity, config
        self.signature = Signature(config)
        self.cache = cache if config.get("response_cache", {}).get("enable") else None
        self.superseded = False  # if so, its answers must neither be read nor stored
        self.queued = 0  # misses that are in `ainfer`
        self.has_members = is_ensemble(config)
        self._chain = chain
        # For `ainfer`. Its threads start on first use, and no other model can take them.
        self._executor = ThreadPoolExecutor(threads, "servecore-infer")
        self._pid = os.getpid()

    @abc.abstractmethod
    def run(
        self,
        given: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
        cast: ResolvedMembers | None = None,
        fresh: bool = False,
    ) -> tuple[Tensors, int]:
        """Return the outputs, and the number of rows in the batch."""

    def submit(self, job: Callable[..., Tensors], *args: Any) -> Future[Tensors]:
        if os.getpid() != self._pid:
            raise forks.lost(f"the threads that run model {self.name!r} for ainfer")
        return self._executor.submit(job, *args)

    def close(self) -> None:
        self._executor.shutdown(wait=False)  # this may be one of its threads
        self._chain.close_version(self._finalise)

    def _finalise(self) -> None:  # noqa: B027
        """Release what the version holds."""


class ServedModel(Served):
    def __init__(self, blueprint: Blueprint, cache: Cache | None, chain: AgentChain) -> None:
        """Load and warm up every instance, or close those that were loaded and raise."""
        self.name = blueprint.name
        Signature(blueprint.config)  # a config's own faults come before a backend's complaints
        with contextlib.ExitStack() as on_failure:
            instances = []
            for place in blueprint.places:
                instances.append(_new_instance(blueprint, place))
                on_failure.callback(instances[-1].close)
            self._instances = InstancePool(instances)
            config = copy.deepcopy(instances[0].backend.config)
            check_supported(self.name, config)
            super().__init__(
                blueprint.version, blueprint.identity, config, cache, chain, threads=len(instances)
            )
            self._warm_up(blueprint.location)
            on_failure.pop_all()

    def run(
        self,
        given: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
        cast: ResolvedMembers | None = None,
        fresh: bool = False,
    ) -> tuple[Tensors, int]:
        return self._run_on(self._instances, given, outputs, parameters)

    def _finalise(self) -> None:
        self._instances.close()

    def _run_on(
        self,
        runner: Instance | InstancePool,
        given: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
    ) -> tuple[Tensors, int]:
        inputs, batch = self.signature.check_inputs(given)
        wanted = self.signature.check_wanted(outputs)
        try:
            made = runner.infer(inputs, wanted, dict(parameters))
        except Error:
            raise
        except (Exception, SystemExit) as error:
            raise InferenceError(
                f"version {self.version} of model {self.name!r} failed: "
                f"{type(error).__name__}: {error}"
            ) from error
        return self.signature.check_outputs(made, wanted, batch), batch or 1

    def _warm_up(self, location: Path) -> None:
        for sample in self.config.get("model_warmup", []):
            try:
                inputs = warmup_inputs(sample, location, batched=self.signature.max_batch_size > 0)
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

"""One version of a model that runs on a backend's instances."""

import contextlib
import copy
import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from servecore.errors import Error, InferenceError, InvalidConfig
from servecore.models.backends.base import Backend, InstanceSpec, Tensors
from servecore.models.config.supported import check_supported
from servecore.models.config.types import Config
from servecore.models.runtime.instances import Instance, InstancePool
from servecore.models.runtime.placement import InstancePlacement
from servecore.models.runtime.resolved_members import ResolvedMembers
from servecore.models.runtime.servable import Servable, VersionContext
from servecore.models.runtime.signature import Signature
from servecore.models.runtime.warmup import warmup_inputs


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class BackendSpec:
    """Which backend loads a version, from which folder, and onto which devices."""

    location: Path
    config: Config
    backend: type[Backend]
    settings: Mapping[str, str]
    placements: list[InstancePlacement]

    def model_file(self, version: int) -> Path:
        folder = self.location / str(version)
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


class BackendModel(Servable):
    def __init__(self, context: VersionContext, spec: BackendSpec) -> None:
        """Load and warm up every instance. On a failure, close those that were loaded."""
        Signature(spec.config)  # validates the config, with clearer errors than a backend's
        with contextlib.ExitStack() as on_failure:
            instances = []
            for placement in spec.placements:
                instances.append(_load_instance(context, spec, placement))
                on_failure.callback(instances[-1].close)
            config = copy.deepcopy(instances[0].backend.config)  # as the backend completed it
            check_supported(context.name, config)
            super().__init__(context, config, threads=len(instances))
            self._instances = InstancePool(instances)
            self._warm_up(spec.location)
            on_failure.pop_all()

    def run(
        self,
        inputs: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
        members: ResolvedMembers | None = None,
        fresh: bool = False,
    ) -> tuple[Tensors, int]:
        return self._run_on(self._instances, inputs, outputs, parameters)

    def _finalise(self) -> None:
        self._instances.close()

    def _run_on(
        self,
        runner: Instance | InstancePool,
        inputs: object,
        outputs: Sequence[str],
        parameters: Mapping[str, Any],
    ) -> tuple[Tensors, int]:
        tensors, batch = self.signature.check_inputs(inputs)
        wanted = self.signature.check_wanted(outputs)
        try:
            returned = runner.infer(tensors, wanted, dict(parameters))
        except Error:
            raise
        except (Exception, SystemExit) as error:
            raise InferenceError(
                f"version {self.version} of model {self.name!r} failed: "
                f"{type(error).__name__}: {error}"
            ) from error
        return self.signature.check_outputs(returned, wanted, batch), batch or 1

    def _warm_up(self, location: Path) -> None:
        for sample in self.config.get("model_warmup", []):
            try:
                inputs = warmup_inputs(sample, location, batched=self.signature.max_batch_size > 0)
                for instance in self._instances.all:
                    for _ in range(sample.get("count", 1)):
                        self._run_on(instance, inputs, (), {})
            except Exception as error:
                raise InvalidConfig(f"model_warmup {sample.get('name', '')!r}: {error}") from error


def _load_instance(
    context: VersionContext, spec: BackendSpec, placement: InstancePlacement
) -> Instance:
    instance_spec = InstanceSpec(
        name=context.name,
        version=context.version,
        instance_name=placement.instance_name,
        location=spec.location,
        file=spec.model_file(context.version),
        config=copy.deepcopy(spec.config),
        settings=dict(spec.settings),
        gpu=placement.gpu,
    )
    return Instance(spec.backend, instance_spec, placement.cores)

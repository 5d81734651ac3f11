"""Sorts a config's fields into those that are supported, ignored with a warning, or refused."""

from servecore.errors import InvalidConfig
from servecore.models.config.batching import DynamicBatching
from servecore.models.config.parameters import CACHE_ROWS
from servecore.models.config.types import DEPENDS_ON, Config, is_ensemble

_TENSOR_FIELDS = {"name", "data_type", "dims", "reshape"}

# Each supported field, mapped to its supported subfields, or to None if all are supported.
_SUPPORTED: dict[str, set[str] | None] = {
    **dict.fromkeys(("name", "platform", "backend", "version_policy", "max_batch_size")),
    **dict.fromkeys(("default_model_filename", "model_warmup", "parameters", "response_cache")),
    **dict.fromkeys(("model_repository_agents", "model_transaction_policy")),
    **dict.fromkeys(("ensemble_scheduling", "dynamic_batching")),
    "input": _TENSOR_FIELDS | {"optional"},
    "output": _TENSOR_FIELDS | {"label_filename"},
    "instance_group": {"name", "kind", "count", "gpus", "host_policy"},
}

# Ignoring one of these would change what a request means, so they fail the load.
_REFUSED = ("sequence_batching", "batch_input", "batch_output")


class ConfigWarning(UserWarning):
    """A config has a field that is valid for Triton, but that servecore ignores."""


def check_supported(name: str, config: Config) -> None:
    """Raise InvalidConfig if the config names another model, or uses a refused field."""
    if config.get("name", name) != name:
        raise InvalidConfig(f"the config's name is {config['name']!r}, but its folder is {name!r}")
    refused = [field for field in _REFUSED if field in config]
    if "ensemble_scheduling" in config and not is_ensemble(config):
        raise InvalidConfig('ensemble_scheduling needs platform: "ensemble"')
    if config.get("model_transaction_policy", {}).get("decoupled"):
        refused.append("model_transaction_policy.decoupled")
    refused += [
        f"{kind}.{field}"
        for kind in ("input", "output")
        for field in ("allow_ragged_batch", "is_shape_tensor")
        if any(field in entry for entry in config.get(kind, []))
    ]
    if refused:
        raise InvalidConfig(f"{refused[0]} is not supported, and it changes what a request means")


def fields_without_effect(config: Config, backend: str) -> set[str]:
    """Return the ignored fields that the config sets, such as "instance_group.passive"."""
    found = config.keys() - _SUPPORTED.keys() - {"optimization"}
    if is_ensemble(config):
        found |= config.keys() & {"backend", "instance_group", "model_warmup"}
        if config.get("parameters", {}).keys() - {CACHE_ROWS, DEPENDS_ON}:
            found.add("parameters")
    found |= DynamicBatching(config).ignored
    applied = {"graph"} if backend == "onnxruntime" else set()
    found |= {f"optimization.{part}" for part in config.get("optimization", {}).keys() - applied}
    for field, parts in _SUPPORTED.items():
        if parts is not None:
            found |= {
                f"{field}.{part}"
                for entry in config.get(field, [])
                for part in entry.keys() - parts
            }
    return found

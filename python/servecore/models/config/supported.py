"""Which parts of a config we act on, which we pass over, and which we must refuse."""

from servecore.errors import InvalidConfig
from servecore.models.config.types import Config, is_ensemble

_TENSOR = {"name", "data_type", "dims", "reshape"}

# Each field that we act on, with the parts of it that we do if that is not all of them.
_HONOURED: dict[str, set[str] | None] = {
    **dict.fromkeys(("name", "platform", "backend", "version_policy", "max_batch_size")),
    **dict.fromkeys(("default_model_filename", "model_warmup", "parameters", "response_cache")),
    **dict.fromkeys(("model_repository_agents", "model_transaction_policy")),
    "ensemble_scheduling": None,
    "input": _TENSOR | {"optional"},
    "output": _TENSOR,
    "instance_group": {"name", "kind", "count", "gpus", "host_policy"},
}

# To pass over one of these would change what a request means.
_REFUSED = ("sequence_batching", "batch_input", "batch_output")


class ConfigWarning(UserWarning):
    """A config has a valid field that has no effect here."""


def check_supported(name: str, config: Config) -> None:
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
    found = config.keys() - _HONOURED.keys() - {"optimization"}
    if is_ensemble(config):
        found |= config.keys() & {"backend", "instance_group", "model_warmup", "parameters"}
    applied = {"graph"} if backend == "onnxruntime" else set()
    found |= {f"optimization.{part}" for part in config.get("optimization", {}).keys() - applied}
    for field, parts in _HONOURED.items():
        if parts is not None:
            found |= {
                f"{field}.{part}"
                for entry in config.get(field, [])
                for part in entry.keys() - parts
            }
    return found

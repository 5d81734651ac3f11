"""The config that a Python model sees in `initialize` and `auto_complete_config`."""

import copy
import json
from collections.abc import Mapping
from typing import Any

from servecore.errors import InvalidConfig
from servecore.models.backends.base import InstanceSpec
from servecore.models.backends.python.messages import unsupported
from servecore.models.config.datatypes import DATA_TYPES
from servecore.models.config.types import Config

# Protobuf's JSON has 64-bit integers as strings, but Triton passes them to a model as numbers.
_INT64_FIELDS = ("dims", "shape", "versions", "priority_levels", "default_priority_level")
_TENSOR: Config = {
    "data_type": "TYPE_INVALID",
    "dims": [],
    "is_shape_tensor": False,
    "is_non_linear_format_io": False,
}
_TENSOR_DEFAULTS: dict[str, Config] = {
    "input": {**_TENSOR, "format": "FORMAT_NONE", "allow_ragged_batch": False, "optional": False},
    "output": {**_TENSOR, "label_filename": ""},
}
_DYNAMIC_BATCHING: Config = {
    "preferred_batch_size": [],
    "max_queue_delay_microseconds": 0,
    "preserve_ordering": False,
    "priority_levels": 0,
    "default_priority_level": 0,
    "priority_queue_policy": {},
}


def server_config(spec: InstanceSpec) -> Config:
    """Return the config as Triton passes it to a model, with defaults and with ints as numbers."""
    config: Config = {
        "name": spec.name,
        "platform": "",
        "backend": "python",
        "runtime": "",
        "version_policy": {"latest": {"num_versions": 1}},
        "max_batch_size": 0,
        "input": [],
        "output": [],
        "batch_input": [],
        "batch_output": [],
        "optimization": {},
        "instance_group": [{}],
        "default_model_filename": spec.file.name,
        "cc_model_filenames": {},
        "metric_tags": {},
        "parameters": {},
        "model_warmup": [],
        "model_transaction_policy": {},
        **_with_numbers(spec.config),
    }
    for side in _TENSOR_DEFAULTS:
        for entry in config[side]:
            _set_defaults(entry, _TENSOR_DEFAULTS[side])
            if "reshape" in entry:
                entry["reshape"].setdefault("shape", [])
    for index, group in enumerate(config["instance_group"]):
        if group.get("kind", "KIND_AUTO") == "KIND_AUTO":
            group["kind"] = "KIND_CPU" if spec.gpu is None else "KIND_GPU"
        gpus = [spec.gpu] if group["kind"] == "KIND_GPU" and spec.gpu is not None else []
        _set_defaults(
            group, {"name": f"{spec.name}_{index}", "count": 1, "gpus": gpus, "passive": False}
        )
        _set_defaults(group, {"secondary_devices": [], "profile": [], "host_policy": ""})
    for parameter in config["parameters"].values():
        parameter.setdefault("string_value", "")
    config["model_transaction_policy"].setdefault("decoupled", False)
    for field, defaults in (
        ("dynamic_batching", _DYNAMIC_BATCHING),
        ("response_cache", {"enable": False}),
    ):
        if field in config:
            _set_defaults(config[field], defaults)
    return config


def apply_completed(config: Config, completed: Config) -> None:
    """Copy the inputs, outputs and batching from `auto_complete_config`'s result to `config`.

    `completed` is in `server_config`'s form, and `config` is in `read_config`'s.
    """
    if completed.get("model_transaction_policy", {}).get("decoupled"):
        raise InvalidConfig("auto_complete_config asks for decoupled, which is not supported")
    if completed["max_batch_size"]:
        config["max_batch_size"] = completed["max_batch_size"]
    if "dynamic_batching" in completed:
        config.setdefault("dynamic_batching", {})
    for side, defaults in _TENSOR_DEFAULTS.items():
        entries = []
        for full in copy.deepcopy(completed[side]):
            entry = {key: value for key, value in full.items() if value != defaults.get(key)}
            if "dims" in entry:
                entry["dims"] = [str(size) for size in entry["dims"]]
            if "reshape" in entry:
                shape = [str(size) for size in entry["reshape"].get("shape", ())]
                entry["reshape"] = {"shape": shape} if shape else {}
            entries.append(entry)
        if entries:
            config[side] = entries


def check_data_types(config: Config) -> None:
    """`initialize` usually reads the types, and would fail obscurely without one."""
    for side in _TENSOR_DEFAULTS:
        for entry in config[side]:
            if entry.get("data_type") not in DATA_TYPES:
                raise InvalidConfig(f"{side} {entry['name']!r} has no valid data_type")


def _set_defaults(entry: Config, defaults: Config) -> None:
    for key, value in defaults.items():
        entry.setdefault(key, copy.copy(value))


def _with_numbers(value: Any, field: str = "") -> Any:
    if isinstance(value, dict):
        # maps with user-chosen keys
        if field in ("parameters", "metric_tags", "cc_model_filenames"):
            return copy.deepcopy(value)
        return {key: _with_numbers(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [_with_numbers(item, field) for item in value]
    return int(value) if field in _INT64_FIELDS or field.endswith("_microseconds") else value


class ModelConfig:
    """The argument and result of `auto_complete_config`.

    A model may add to its config, but may not contradict it.
    """

    def __init__(self, model_config: str) -> None:
        self._model_config: Config = json.loads(model_config)

    def __getattr__(self, name: str) -> Any:
        raise unsupported("ModelConfig", name)

    def __str__(self) -> str:
        return json.dumps(self._model_config)

    def as_dict(self) -> Config:
        return self._model_config

    def set_max_batch_size(self, max_batch_size: int) -> None:
        configured = self._model_config["max_batch_size"]
        if configured > max_batch_size:
            raise InvalidConfig(
                f"max_batch_size is {configured} in the config, but the model allows only "
                f"{max_batch_size}"
            )
        self._model_config["max_batch_size"] = int(max_batch_size)

    def set_dynamic_batching(self) -> None:
        self._model_config.setdefault("dynamic_batching", copy.deepcopy(_DYNAMIC_BATCHING))

    def set_model_transaction_policy(self, transaction_policy_dict: Mapping[str, bool]) -> None:
        if unknown := set(transaction_policy_dict) - {"decoupled"}:
            raise InvalidConfig(f"model_transaction_policy has no field {min(unknown)!r}")
        self._model_config["model_transaction_policy"].update(transaction_policy_dict)

    def add_input(self, input: Mapping[str, Any]) -> None:
        self._add("input", input, allowed={"optional"})

    def add_output(self, output: Mapping[str, Any]) -> None:
        self._add("output", output, allowed=set())

    def _add(self, side: str, given: Mapping[str, Any], allowed: set[str]) -> None:
        what = f"auto_complete_config's {side} {given.get('name', '')!r}"
        required = {"name", "data_type", "dims"}
        if missing := required - set(given):
            raise InvalidConfig(f"{what} has no {min(missing)!r}")
        if unknown := set(given) - required - allowed:
            raise InvalidConfig(f"{what} cannot set {min(unknown)!r}")
        if given["data_type"] not in DATA_TYPES:
            raise InvalidConfig(f"{what} has the unknown data_type {given['data_type']!r}")
        new = {**given, "dims": [int(size) for size in given["dims"]]}
        entries = self._model_config[side]
        entry = next((entry for entry in entries if entry["name"] == new["name"]), None)
        if entry is None:
            entries.append(_TENSOR_DEFAULTS[side] | new)
            return
        for key in ("data_type", "dims"):
            if entry[key] not in (_TENSOR[key], new[key]):
                raise InvalidConfig(f"{what} has {key} {new[key]}, but the config has {entry[key]}")
        entry.update(new)

"""The type of a parsed config."""

from typing import Any

Config = dict[str, Any]  # as `read_config` returns it: defaults are left out, and int64s are strs


def is_ensemble(config: Config) -> bool:
    return config.get("platform") == "ensemble"

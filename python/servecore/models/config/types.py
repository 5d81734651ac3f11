"""The type of a parsed config, and the names that several folders look for in one."""

from typing import Any

Config = dict[str, Any]  # as `read_config` returns it: defaults are left out, and int64s are strs

DEPENDS_ON = "servecore.depends_on"  # a parameter


def is_ensemble(config: Config) -> bool:
    return config.get("platform") == "ensemble"

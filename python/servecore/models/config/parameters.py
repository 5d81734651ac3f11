"""Our own settings in a config. They are `parameters`, so that the file stays valid for Triton."""

import math

from servecore.errors import InvalidConfig
from servecore.models.config.types import DEPENDS_ON, Config

CACHE_ROWS = "servecore.cache_rows"
MAX_EXECUTION_SECONDS = "servecore.max_execution_seconds"
OURS = frozenset((DEPENDS_ON, CACHE_ROWS, MAX_EXECUTION_SECONDS))


def parse_flag(text: str) -> bool:
    if text.lower() not in ("0", "1", "false", "true", "off", "on"):
        raise ValueError("0, 1, false or true")
    return text.lower() in ("1", "true", "on")


def caches_rows(config: Config) -> bool:
    text = _text_of(config, CACHE_ROWS)
    try:
        return text is not None and parse_flag(text)
    except ValueError as error:
        raise InvalidConfig(
            f"the parameter {CACHE_ROWS} is {text!r}, but must be {error}"
        ) from None


def is_cached(config: Config) -> bool:
    return bool(config.get("response_cache", {}).get("enable")) or caches_rows(config)


def max_execution_seconds(config: Config, default: float | None) -> float | None:
    if (text := _text_of(config, MAX_EXECUTION_SECONDS)) is None:
        return default
    try:
        if (seconds := float(text)) > 0:
            return None if seconds == math.inf else seconds
    except ValueError:
        pass
    raise InvalidConfig(
        f"the parameter {MAX_EXECUTION_SECONDS} is {text!r}, but must be a number above 0"
    )


def _text_of(config: Config, name: str) -> str | None:
    parameter = config.get("parameters", {}).get(name)
    return None if parameter is None else str(parameter.get("string_value", ""))

"""Triton's model configuration, read and written by protobuf, which is imported on first use."""

from servecore.models.config.formats import (
    format_config,
    parse_config,
    read_config,
    with_defaults,
)

__all__ = ["format_config", "parse_config", "read_config", "with_defaults"]

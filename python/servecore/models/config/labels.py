"""The names of an output's classes, from the file that its `label_filename` names."""

import dataclasses
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path

from servecore.models.config.supported import ConfigWarning
from servecore.models.config.types import Config


@dataclasses.dataclass(frozen=True, slots=True)
class Labels:
    """What classification needs to know of a version. It may outlive the version."""

    batched: bool  # whether an output's first axis counts rows
    by_output: Mapping[str, Sequence[bytes]]


def read_labels(config: Config, folder: Path) -> Labels:
    """A file that cannot be read does not fail the load, since most requests need no labels."""
    by_output = {}
    for output in config.get("output", []):
        if filename := output.get("label_filename"):
            try:
                if Path(filename).is_absolute() or ".." in Path(filename).parts:
                    raise OSError(f"{filename!r} is outside the model's folder")
                by_output[output["name"]] = (folder / filename).read_bytes().splitlines()
            except OSError as error:
                message = f"model {config['name']!r}: {output['name']!r} has no labels: {error}"
                warnings.warn(message, ConfigWarning, stacklevel=1)
    return Labels(config.get("max_batch_size", 0) > 0, by_output)

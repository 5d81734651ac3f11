"""What state a version is in, and what a load should do about it."""

import dataclasses
import enum
import operator
from collections.abc import Hashable, Mapping

from servecore.errors import InvalidRequest

Version = int | str | None
Fingerprints = Mapping[int, Hashable]  # equal fingerprints mean that a version is unchanged


class ModelState(enum.Enum):
    """The lifecycle state of one version of a model."""

    UNKNOWN = "UNKNOWN"
    LOADING = "LOADING"
    READY = "READY"
    UNLOADING = "UNLOADING"
    UNAVAILABLE = "UNAVAILABLE"


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class VersionState:
    state: ModelState
    reason: str = ""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Plan:
    load: tuple[int, ...]
    retire: tuple[int, ...]  # after every load has succeeded; includes the versions being reloaded


def plan(wanted: Fingerprints, serving: Fingerprints, *, explicit: bool) -> Plan:
    """Decide which versions to load and which to retire.

    An explicit load that would change nothing reloads every version.
    """
    unchanged = {v for v in wanted if v in serving and serving[v] == wanted[v]}
    if explicit and wanted == serving:
        unchanged.clear()
    return Plan(
        load=tuple(sorted(wanted.keys() - unchanged)),
        retire=tuple(sorted(serving.keys() - unchanged)),
    )


def version_number(version: Version) -> int | None:
    """Return the version as an int, or None for "the latest"."""
    try:
        if version is None:
            return None
        number = int(version) if isinstance(version, str) else operator.index(version)
        if number >= -1 and not isinstance(version, bool):
            return None if number == -1 else number
    except (TypeError, ValueError):
        pass
    raise InvalidRequest(f"a version is a whole number, or -1 for the latest; got {version!r}")

"""The other models that one request depends on: an ensemble's members, and the models it calls.

Members are resolved once, so that the request's key names the same versions that its steps use.
A call goes to the version that is served when it is made, and is then compared with the key's.
"""

from collections.abc import Hashable, Iterable
from typing import NamedTuple

from servecore.models.config.labels import Labels
from servecore.models.lifecycle.loaded_version import LoadedVersion


class Callee(NamedTuple):
    """A name and version that a model has called, and what they stood for at one moment."""

    name: str
    version: int | None  # None for the latest
    versions: tuple[LoadedVersion, ...]  # the model's, and then any ensemble members'
    identity: tuple[Hashable, ...]


# What an answer was computed from. No key has FAILED_CALL, so an answer that has it is not stored.
Calls = frozenset[Callee | str]
FAILED_CALL = "failed"
NO_CALLS: Calls = frozenset()


class ResolvedMembers:
    __slots__ = ("_in_key", "callees", "identity", "labels", "steps", "versions")

    def __init__(
        self,
        steps: Iterable[tuple[LoadedVersion, "ResolvedMembers | None"]],
        callees: frozenset[Callee] = frozenset(),
        labels: Labels | None = None,
    ) -> None:
        self.labels = labels  # an ensemble's, with those that it takes from these members
        self.steps = tuple(steps)  # each step's version, and its members if it is an ensemble too
        self.versions: list[LoadedVersion] = []  # at every depth
        for loaded, nested in self.steps:
            self.versions += [loaded, *(nested.versions if nested else ())]
        self.identity: tuple[Hashable, ...] = tuple(
            [(loaded.version, loaded.fingerprint) for loaded in self.versions]
        )
        self.callees, self._in_key = callees, self.versions
        if callees:
            self.identity += tuple(sorted((c.name, str(c.version), c.identity) for c in callees))
            self._in_key = self.versions + [v for callee in callees for v in callee.versions]

    def are_identified(self) -> bool:
        return all((model := v.model) and model.context.is_identified for v in self._in_key)

    def any_superseded(self) -> bool:
        """A finalised member counts, since its labels may not have been seen."""
        return any(loaded.superseded or loaded.model is None for loaded in self._in_key)


NO_MEMBERS = ResolvedMembers(())

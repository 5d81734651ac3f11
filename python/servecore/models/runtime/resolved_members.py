"""The member versions that one request to an ensemble runs on.

They are resolved once, so that the request's key names the same versions that its steps use.
"""

from collections.abc import Iterable

from servecore.models.lifecycle.loaded_version import LoadedVersion


class ResolvedMembers:
    __slots__ = ("identity", "steps", "versions")

    def __init__(self, steps: Iterable[tuple[LoadedVersion, "ResolvedMembers | None"]]) -> None:
        self.steps = tuple(steps)  # each step's version, and its members if it is an ensemble too
        self.versions: list[LoadedVersion] = []  # at every depth
        for loaded, nested in self.steps:
            self.versions += [loaded, *(nested.versions if nested else ())]
        self.identity = tuple([(loaded.version, loaded.fingerprint) for loaded in self.versions])

    def are_identified(self) -> bool:
        return all((model := v.model) and model.context.is_identified for v in self.versions)

    def any_superseded(self) -> bool:
        return any(loaded.superseded for loaded in self.versions)

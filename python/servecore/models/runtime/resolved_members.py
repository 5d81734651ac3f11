"""The versions that one request to an ensemble runs on. Its key and its steps use the same ones."""

from collections.abc import Iterable

from servecore.models.lifecycle.loaded_version import LoadedVersion


class ResolvedMembers:
    __slots__ = ("identity", "slots", "steps")

    def __init__(self, steps: Iterable[tuple[LoadedVersion, "ResolvedMembers | None"]]) -> None:
        self.steps = tuple(steps)  # each step's version, and its own cast if it is an ensemble
        self.slots: list[LoadedVersion] = []
        for slot, inner in self.steps:
            self.slots += [slot, *(inner.slots if inner else ())]
        self.identity = tuple([(slot.version, slot.fingerprint) for slot in self.slots])

    def is_current(self) -> bool:
        """Whether no member is being replaced."""
        return not any(
            (model := slot.model) is None or slot.retired or model.superseded for slot in self.slots
        )

"""One load of one model, as the steps that the supervisor takes in order."""

import abc
from collections.abc import Collection
from typing import Any

from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.lifecycle.states import Fingerprints


class LoadAttempt(abc.ABC):
    """Any step up to and including `before_swap` may raise, which fails the whole load."""

    def __init__(self, name: str, *, explicit: bool) -> None:
        self.name, self.explicit = name, explicit
        self.versions: list[int] = []  # the versions that it is expected to load
        self.rejected: dict[int, str] = {}  # versions that were skipped, and why
        self.absent = False  # there is no such model, so nothing should be remembered about it
        self.begun = False  # `choose` has run, and must not run again after a postponement

    @abc.abstractmethod
    def choose(self, serving: Collection[int]) -> None:
        """Set `versions`, so that their state is LOADING during the slow steps."""

    def needs(self) -> Collection[str]:
        """Return the models whose loads and unloads must finish first. May start loading them."""
        return ()

    @abc.abstractmethod
    def prepare(self) -> Fingerprints:
        """Return the versions that should be served, each with its fingerprint."""

    @abc.abstractmethod
    def load(self, version: int) -> Any: ...

    def is_large(self, version: int) -> bool:
        """Whether the version takes much memory, even if loading it does not grow the process."""
        return False

    def leaves_cycles(self, version: int) -> bool:
        """Whether closing the version may leave its memory in reference cycles."""
        return True

    def before_swap(self, retiring: list[LoadedVersion]) -> None:  # noqa: B027
        """Called when the new versions are loaded, just before they replace those in `retiring`."""

    def succeeded(self) -> None:  # noqa: B027
        """Called once the new versions are being served. Must not raise."""

    def failed(self) -> None:  # noqa: B027
        """Called after a failure, once the versions that did load are closed. Must not raise."""

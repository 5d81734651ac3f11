"""One load of one model, as the steps that the supervisor takes in order."""

import abc
from collections.abc import Collection
from typing import Any

from servecore.models.lifecycle.loaded_version import LoadedVersion
from servecore.models.lifecycle.states import Fingerprints


class LoadAttempt(abc.ABC):
    """Any step up to `before_swap` may raise, which fails the whole load."""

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
        """Return the other models whose operations must end first. It may start their loads."""
        return ()

    @abc.abstractmethod
    def prepare(self) -> Fingerprints:
        """Return the versions that should be served."""

    @abc.abstractmethod
    def load(self, version: int) -> Any: ...

    def before_swap(self, retiring: list[LoadedVersion]) -> None:  # noqa: B027
        """The new versions are loaded, and are about to replace those in `retiring`."""

    def succeeded(self) -> None:  # noqa: B027
        """The new versions are being served. Must not raise."""

    def failed(self) -> None:  # noqa: B027
        """Whatever was loaded has been closed. Must not raise."""

"""One load of one model, as the steps that the supervisor takes in order."""

import abc
from collections.abc import Collection
from typing import Any

from servecore.models.lifecycle.states import Fingerprints


class LoadAttempt(abc.ABC):
    """Any step up to `before_swap` may raise, which fails the whole load."""

    def __init__(self, name: str, *, explicit: bool) -> None:
        self.name, self.explicit = name, explicit
        self.versions: list[int] = []  # the best guess so far at what this load is for
        self.rejected: dict[int, str] = {}  # versions that were passed over, and why
        self.absent = False  # there is no such model, so nothing should be remembered about it
        self.begun = False  # it has chosen, and may have been waiting for other models since

    @abc.abstractmethod
    def choose(self, serving: Collection[int]) -> None:
        """Set `versions`, so that they read LOADING during the slow steps."""

    def needs(self) -> Collection[str]:
        """Return the other models whose operations must end first. It may start their loads."""
        return ()

    @abc.abstractmethod
    def prepare(self) -> Fingerprints:
        """Return the versions that should be served."""

    @abc.abstractmethod
    def load(self, version: int) -> Any: ...

    def before_swap(self, *, kept: list[Any], retiring: list[Any]) -> None:  # noqa: B027
        """Every version is loaded, and of the old models some will stay and some be retired."""

    def succeeded(self) -> None:  # noqa: B027
        """The new versions are being served. Must not raise."""

    def failed(self) -> None:  # noqa: B027
        """Whatever was loaded has been closed. Must not raise."""

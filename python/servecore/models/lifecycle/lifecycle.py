"""Version swapping without a repository, for servers that find and load their own models."""

from collections.abc import Callable, Collection, Iterable
from concurrent.futures import Future
from typing import Any

from servecore.errors import InvalidRequest
from servecore.models.lifecycle.load_attempt import LoadAttempt
from servecore.models.lifecycle.states import Fingerprints, version_number
from servecore.models.lifecycle.supervisor import Supervisor

Loader = Callable[[str, int], Any]


class Lifecycle(Supervisor):
    """Loads, swaps and unloads versions of models under traffic.

    `loader(name, version)` returns any object. If the object has a `close()` method, that method is
    called once, after the object is replaced or unloaded and its last handle is released.
    """

    def __init__(self, loader: Loader, *, load_threads: int = 4) -> None:
        if not callable(loader):
            raise TypeError(f"loader must be a function, not {type(loader).__name__}")
        super().__init__(load_threads)
        self._loader = loader

    def load(self, name: str, versions: Iterable[int | str] | None = None) -> Future[None]:
        """Serve exactly these versions: by default those served now, or else version 1.

        Versions that are already served are kept, unless that would leave nothing to change: then
        they are all reloaded. If any version fails to load, the old versions keep serving, and the
        future raises.
        """
        if not isinstance(name, str) or not name:
            raise InvalidRequest(f"a model's name is a str that is not empty; got {name!r}")
        return self._load(_LoaderAttempt(name, self._loader, _numbers(versions)))


def _numbers(versions: Iterable[int | str] | None) -> list[int]:
    if versions is None:
        return []
    given = (
        list(versions) if isinstance(versions, Iterable) and not isinstance(versions, str) else []
    )
    numbers = [number for version in given if (number := version_number(version)) is not None]
    if not given or len(numbers) < len(given):
        raise InvalidRequest(
            f"versions is a list of version numbers, such as [7]; got {versions!r}"
        )
    return numbers


class _LoaderAttempt(LoadAttempt):
    def __init__(self, name: str, loader: Loader, versions: list[int]) -> None:
        super().__init__(name, explicit=True)
        self._loader, self.versions = loader, versions

    def choose(self, serving: Collection[int]) -> None:
        self.versions = self.versions or list(serving) or [1]

    def prepare(self) -> Fingerprints:
        return dict.fromkeys(self.versions)

    def load(self, version: int) -> Any:
        return self._loader(self.name, version)

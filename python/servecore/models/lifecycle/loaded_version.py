"""A loaded version, which lives until it is retired and its last request has ended."""

import _thread
import contextlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Self

from servecore.errors import ModelUnavailable


class LoadedVersion:
    """One version's model, with the requests and handles that hold it.

    A retired version accepts no new holds. When its last hold is released it is finalised: the
    model is closed, and `model` becomes None.

    A hold is its holder's key in a dict, so releasing one twice, or one that was never taken, is
    harmless. That lets a caller clean up after an interrupt at any point. There is no lock: a
    holder adds itself before it reads `_retired`, and `retire` sets that before it reads the dict.
    """

    def __init__(
        self,
        name: str,
        version: int,
        fingerprint: Hashable,
        model: Any,
        on_drained: Callable[["LoadedVersion"], None],
    ) -> None:
        """`on_drained` may be called more than once. It must `claim` the version first."""
        self.name, self.version, self.fingerprint, self.model = name, version, fingerprint, model
        self.superseded = False  # it is being replaced, so its requests must bypass the cache
        self.finalised: Future[None] = Future()
        self._holders: dict[object, object] = {}  # each with the request that it counts as
        self._retired = False
        self._claimed = threading.Lock()
        self._on_drained = on_drained

    @property
    def requests(self) -> int:
        return len(set(self._holders.copy().values()))

    def try_acquire(self, holder: object, beside: object = None) -> bool:
        """Add a hold, unless the version is retired and no longer held by `beside`."""
        self._holders[holder] = holder
        if not self._retired or beside in self._holders:
            return True
        self.release(holder)
        return False

    def extend(self, request: object, holder: object) -> None:
        """Add a hold for work that may outlast a request. Requires: `request` has a hold."""
        self._holders[holder] = request

    def release(self, holder: object, *, from_gc: bool = False) -> None:
        self._holders.pop(holder, None)
        if not self._retired or self._holders or self._claimed.locked():
            return
        if from_gc:
            # The garbage collector may have interrupted a thread that holds any lock. Unlike
            # `threading.Thread`, this way of starting a thread takes none.
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(self._on_drained, (self,))
        else:
            self._on_drained(self)

    def retire(self) -> bool:
        """Refuse new requests. Return True if none is running: the caller must then finalise it."""
        self.superseded = self._retired = True
        return not self._holders and self.claim()

    def claim(self) -> bool:
        """Return True to just one caller, who must finalise the version."""
        return self._claimed.acquire(blocking=False)


class Handle:
    """Keeps one version loaded until released. Forwards calls and other attributes to the model."""

    __slots__ = ("_held", "_holder", "name", "version")

    def __init__(self, find: Callable[[], LoadedVersion]) -> None:
        """Hold what `find()` returns. A retired version is no longer found, so this ends."""
        self._held: LoadedVersion | None = None
        self._holder = object()  # not `self`, which could then never be collected
        while True:
            self._held = loaded = find()
            if loaded.try_acquire(self._holder):
                break
        self.name, self.version = loaded.name, loaded.version

    @property
    def model(self) -> Any:
        """What the loader returned."""
        return self._loaded_version().model

    def release(self) -> None:
        if (loaded := self._held) is not None:
            loaded.release(self._holder)
            self._held = None

    def _loaded_version(self) -> LoadedVersion:
        if (loaded := self._held) is None:
            raise ModelUnavailable(f"this handle on {self.name!r} has been released")
        return loaded

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__") or attribute in Handle.__slots__:
            raise AttributeError(attribute)
        return getattr(self.model, attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        if (loaded := getattr(self, "_held", None)) is not None:
            loaded.release(self._holder, from_gc=True)

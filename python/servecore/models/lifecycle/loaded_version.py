"""A loaded version, which lives until it is retired and its last request has ended."""

import _thread
import contextlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Self

from servecore.errors import ModelUnavailable


class LoadedVersion:
    """One version's model, with a count of the requests and handles that hold it.

    A retired version accepts no new holds. When its last hold is released it is finalised: the
    model is closed, and `model` becomes None.
    """

    def __init__(
        self,
        name: str,
        version: int,
        fingerprint: Hashable,
        model: Any,
        on_drained: Callable[["LoadedVersion"], None],
    ) -> None:
        self.name, self.version, self.fingerprint, self.model = name, version, fingerprint, model
        self.requests = 0
        self.superseded = False  # it is being replaced, so its requests must bypass the cache
        self.finalised: Future[None] = Future()
        self._retired = False
        self._on_drained = on_drained
        # Reentrant: the garbage collector may release a handle on a thread that holds this lock.
        self._lock = threading.RLock()

    def try_acquire(self) -> bool:
        """Count a new request, unless the version is retired."""
        with self._lock:
            if not self._retired:
                self.requests += 1
            return not self._retired

    def acquire_again(self) -> None:
        """Add a hold for a caller that already has one. This works on a retired version too."""
        with self._lock:
            if self.requests == 0:
                raise ModelUnavailable(f"this handle on {self.name!r} has been released")
            self.requests += 1

    def release(self, *, from_gc: bool = False) -> None:
        with self._lock:
            self.requests -= 1
            drained = self._retired and self.requests == 0
        if drained and from_gc:
            # The garbage collector may have interrupted a thread that holds any lock. Unlike
            # `threading.Thread`, this way of starting a thread takes none.
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(self._on_drained, (self,))
        elif drained:
            self._on_drained(self)

    def retire(self) -> bool:
        """Refuse new requests. Return True if none is running: the caller must then finalise it."""
        with self._lock:
            self.superseded = self._retired = True
            return self.requests == 0


class Handle:
    """Keeps one version loaded until released. Forwards calls and other attributes to the model."""

    __slots__ = ("_held", "name", "version")

    def __init__(self, acquired: LoadedVersion) -> None:
        self._held = [acquired]  # a list, because `pop` lets only one thread release it
        self.name, self.version = acquired.name, acquired.version

    @property
    def model(self) -> Any:
        """What the loader returned."""
        return self._loaded_version().model

    def release(self) -> None:
        try:
            loaded = self._held.pop()
        except IndexError:
            return
        loaded.release()

    def _loaded_version(self) -> LoadedVersion:
        try:
            return self._held[0]
        except IndexError:
            raise ModelUnavailable(f"this handle on {self.name!r} has been released") from None

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("__") or attribute == "_held":
            raise AttributeError(attribute)
        return getattr(self.model, attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.model(*args, **kwargs)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def __del__(self) -> None:
        if self._held:
            self._held.pop().release(from_gc=True)

"""A loaded version, which lives until it is retired and its last request has ended."""

import _thread
import contextlib
import threading
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from typing import Any, Self

from servecore.errors import ModelUnavailable


class LoadedVersion:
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
        self.retired = False
        self.finalised: Future[None] = Future()
        self._on_drained = on_drained
        self._lock = threading.RLock()  # a collected handle may leave at any point

    def enter(self) -> bool:
        """Count a new request, unless the slot is retired."""
        with self._lock:
            if not self.retired:
                self.requests += 1
            return not self.retired

    def enter_again(self) -> None:
        """Count work that may outlast a request that has already entered."""
        with self._lock:
            if self.requests == 0:
                raise ModelUnavailable(f"this handle on {self.name!r} has been released")
            self.requests += 1

    def leave(self, *, collecting: bool = False) -> None:
        with self._lock:
            self.requests -= 1
            drained = self.retired and self.requests == 0
        if drained and collecting:
            # The collector may have interrupted the holder of any lock, and this call takes none.
            with contextlib.suppress(RuntimeError):  # the interpreter is exiting
                _thread.start_new_thread(self._on_drained, (self,))
        elif drained:
            self._on_drained(self)

    def retire(self) -> bool:
        """Take no more requests. Returns True if there are none, and then the caller finalises."""
        with self._lock:
            self.retired = True
            return self.requests == 0


class Handle:
    """Holds one version until it is released. Other attributes are the loaded model's."""

    __slots__ = ("_held", "name", "version")

    def __init__(self, entered: LoadedVersion) -> None:
        self._held = [entered]  # a list, so that only one thread can take it out
        self.name, self.version = entered.name, entered.version

    @property
    def model(self) -> Any:
        """What the loader returned."""
        return self._slot().model

    def release(self) -> None:
        try:
            slot = self._held.pop()
        except IndexError:
            return
        slot.leave()

    def _slot(self) -> LoadedVersion:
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
            self._held.pop().leave(collecting=True)

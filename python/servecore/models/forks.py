"""Support for `fork`: a child inherits its parent's models, but not the threads that ran them."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from servecore.errors import ModelUnavailable

Owner = TypeVar("Owner")

_callbacks: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


class Forked(ModelUnavailable):
    """A request in a forked child needs a thread that exists only in the parent."""


def lost(what: str) -> Forked:
    """Return the error to raise when `what`, such as a thread, did not survive a fork."""
    return Forked(f"{what} did not survive a fork; make a repository in each worker")


def repair_in_child(owner: Owner, repair: Callable[[Owner], None]) -> None:
    """Call `repair(owner)` in each forked child. Holds only a weak reference to `owner`."""
    _callbacks[owner] = repair


def _run_callbacks() -> None:
    for owner, repair in list(_callbacks.items()):
        repair(owner)


os.register_at_fork(after_in_child=_run_callbacks)

"""A forked child has its parent's models, but none of the threads that served them."""

import os
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from servecore.errors import ModelUnavailable

Owner = TypeVar("Owner")

_repairs: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()


class Forked(ModelUnavailable):
    """A request needs a thread that stayed in the parent."""


def lost(what: str) -> Forked:
    return Forked(f"{what} did not survive a fork; make a repository in each worker")


def repair_in_child(owner: Owner, repair: Callable[[Owner], None]) -> None:
    """Call `repair(owner)` in each forked child, for as long as the owner lives."""
    _repairs[owner] = repair


def _repair_all() -> None:
    for owner, repair in list(_repairs.items()):
        repair(owner)


os.register_at_fork(after_in_child=_repair_all)

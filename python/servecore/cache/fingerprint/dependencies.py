"""Keeps the digest of one function's code and dependencies current."""

import dataclasses
import functools
import inspect
import itertools
import logging
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from servecore.cache.fingerprint.code import is_found_by_name
from servecore.cache.fingerprint.instances import read_self
from servecore.cache.fingerprint.reader import digest_root, dispatch
from servecore.cache.fingerprint.snapshot import Snapshot
from servecore.cache.fingerprint.walk import Mode, Walk, combine
from servecore.extras import package_of

DependsOn = Sequence[object] | Callable[[Any], Sequence[object]]

_log = logging.getLogger("servecore.cache")
_revisions = itertools.count()
_SELF = object()  # stands for the instance among its own dependencies, so as not to keep it alive
_CHANGES_BEFORE_WARNING = 3


def check_depends_on(given: DependsOn) -> DependsOn:
    """A model is callable too, and is not to be mistaken for a function of `self`."""
    is_function = inspect.isroutine(given) or isinstance(given, functools.partial | attrgetter)
    if is_function:
        return given
    for each in (listed := _as_tuple(given)):
        if type(each) is str and (os.sep in each or "." in each[1:]) and os.path.exists(each):
            raise ValueError(
                f"depends_on would read {each!r} as text, and not as the file that it names. For "
                "what was loaded from the file, list sc.fingerprint(Path(...)). If the function "
                "reads the file in each call, list the Path."
            )
    return listed


def _as_tuple(listed: object) -> tuple[object, ...]:
    if not isinstance(listed, list | tuple):
        raise TypeError(
            f"depends_on takes a list, as in depends_on=[model], not {type(listed).__name__}. "
            "On a method, it may be a function of self that returns the list."
        )
    return tuple(listed)


@dataclasses.dataclass(frozen=True, slots=True)
class _Reading:
    digest: bytes
    snapshot: Snapshot


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class _State:
    listed: tuple[object, ...]
    readings: list[_Reading]  # one for each listed object, and then one for the code and `self`
    listed_variables: set[object]
    token: bytes
    revision: int  # changes with the token, and after a write that may since have been undone
    owner: object  # the weak reference whose callback drops this state


class Dependencies:
    """The dependencies of one function, or of one method on each of its instances.

    A state is immutable and is replaced whole, so only a thread that reads contents takes a lock.
    """

    function: Callable[..., Any]  # set before the first call, since it may be unpickled last

    def __init__(
        self,
        name: str,
        depends_on: DependsOn,
        *,
        key: Callable[..., Any] | None,
        vouched: bool,
    ) -> None:
        """`vouched` says that the function has a version too."""
        self._name, self._key, self._vouched = name, key, vouched
        self._list_for = depends_on if callable(depends_on) else None
        self._listed = () if callable(depends_on) else tuple(depends_on)
        self._states: dict[int, _State] = {}  # by the id of the instance, or of None
        self._locks: dict[int, threading.RLock] = {}  # by process, since a fork may copy one held
        self._last = threading.local()
        self._changes = 0

    def token(self, instance: object) -> bytes:
        """Return the dependencies' part of a key. `instance` is None for a plain function."""
        state = self._current(instance)
        self._last.revision = state.revision
        return state.token

    def unchanged(self, instance: object) -> Callable[[], bool]:
        """Return a test of whether all is still as it was when this thread last made a key."""
        return functools.partial(self._has_revision, instance, self._last.revision)

    def forget(self) -> None:
        """Make the next call read everything again."""
        self._states.clear()

    def _has_revision(self, instance: object, revision: int) -> bool:
        try:
            if self._current(instance).revision == revision:
                return True
        except (TypeError, ValueError, OSError):  # the next call will raise it
            pass
        self._changes += 1
        if self._changes == _CHANGES_BEFORE_WARNING:
            _log.warning(
                "the dependencies of %s keep changing while it runs, and such calls are not "
                "cached. It may be changing them itself, by running a model in training mode or "
                "by writing to a variable that it also reads.",
                self._name,
            )
        return False

    def _current(self, instance: object) -> _State:
        listed = self._listed
        if self._list_for is not None:
            found = _as_tuple(self._list_for(instance))
            listed = tuple([_SELF if each is instance else each for each in found])
        state = self._states.get(id(instance))
        if state is not None and (listed is state.listed or _all_same(listed, state.listed)):
            for reading in state.readings:
                if not reading.snapshot.is_current():
                    break
            else:
                return state
        with self._locks.setdefault(os.getpid(), threading.RLock()):
            state = self._read(instance, listed, self._states.get(id(instance)))
            self._states[id(instance)] = state
            return state

    def _read(self, instance: object, listed: tuple[object, ...], old: _State | None) -> _State:
        """Read what has changed since `old`, and keep the other readings."""
        owner = old.owner if old else self._watch_lifetime(instance)
        variables = old.listed_variables if old else set()
        saw_write = old is not None and any(each.snapshot.saw_write() for each in old.readings)
        previous = dict(enumerate(zip(old.listed, old.readings, strict=False) if old else ()))
        new_walk = functools.partial(
            Walk, dispatch=dispatch, own_package=_own_package(self.function)
        )
        code = new_walk(snapshot=Snapshot(instance), listed_variables=variables)
        readings: list[_Reading] = []
        for index, each in enumerate(listed):
            thing = instance if each is _SELF else each
            was, reading = previous.get(index, (None, None))
            if not (reading and _is_same(was, each) and reading.snapshot.is_current()):
                walk = new_walk(snapshot=Snapshot(instance))
                digest = digest_root(f"depends_on[{index}]", walk.read, thing, Mode.LISTED)
                reading = _Reading(digest, walk.snapshot)
            readings.append(reading)
            if not _is_plain(thing):
                code.listed[id(thing)] = reading.digest
                code.listed_classes.add(type(thing))
        readings.append(_Reading(self._read_code(code, instance), code.snapshot))
        token = combine(*[reading.digest for reading in readings])
        same = old is not None and old.token == token and not saw_write
        return _State(
            listed=listed,
            readings=readings,
            listed_variables=variables,
            token=token,
            revision=old.revision if old and same else next(_revisions),
            owner=owner,
        )

    def _read_code(self, walk: Walk, instance: object) -> bytes:
        function = self.function
        walk.vouched = self._vouched
        parts = [
            digest_root(self._name, walk.read, function, Mode.LISTED),
            digest_root("key", walk.read, self._key, Mode.LISTED),
        ]
        if instance is not None:
            parts.append(digest_root("self", read_self, walk, instance, function))
        return combine(*parts)

    def _watch_lifetime(self, instance: object) -> object:
        if instance is None:
            return None
        try:
            return weakref.ref(instance, functools.partial(self._states.pop, id(instance)))
        except TypeError:
            raise TypeError(
                f"depends_on= cannot follow instances of {type(instance).__name__}, because they "
                'cannot be weakly referenced. Add "__weakref__" to its __slots__.'
            ) from None


def _own_package(function: Callable[..., Any]) -> str | None:
    """Return the package that memoized its own function, which is the user's even if installed."""
    if not inspect.isfunction(function) or is_found_by_name(function):
        return None  # it was decorated somewhere else, and may be a library's
    package = package_of(getattr(inspect.unwrap(function), "__globals__", {}).get("__name__"))
    return None if package == "servecore" else package


def _is_plain(value: object) -> bool:
    """Whether equal objects of its type are interchangeable, so that its address means nothing."""
    return type(value) in (str, bytes, int) or isinstance(value, Path)


def _is_same(new: object, old: object) -> bool:
    return new is old or (type(new) is type(old) and _is_plain(new) and new == old)


def _all_same(new: tuple[object, ...], old: tuple[object, ...]) -> bool:
    return len(new) == len(old) and all(map(_is_same, new, old))

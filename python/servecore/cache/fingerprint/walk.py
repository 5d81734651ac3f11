"""The state of one walk over an object, which the functions that read each kind of object share."""

import dataclasses
import enum
import hashlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

from servecore.cache.fingerprint.origin import is_library
from servecore.cache.fingerprint.snapshot import ABSENT, Snapshot
from servecore.extras import package_of
from servecore.values import classes

_SCALARS = {str, bytes, int, bool, float, type(None), type(...), type(NotImplemented), complex}


class Unreadable(Exception):
    """An object's contents cannot be read. `steps` leads from it back to the root."""

    def __init__(self, reason: str) -> None:
        self.reason, self.in_variable = reason, False
        self.steps: list[str] = []


class Mode(enum.Enum):
    """How an object was reached, which decides how much of it is read."""

    LISTED = enum.auto()  # by the user, perhaps in containers. A path stands for its contents.
    HELD = enum.auto()  # by another object, or by a closure
    FITTED = enum.auto()  # by an estimator, which sets an attribute whenever it writes to an array
    GLOBAL = enum.auto()  # by name. A library's object, but for models and values, is not read.
    COPY = enum.auto()  # a copy of native state, which nothing can change


def combine(*parts: bytes | str) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        data = part.encode(errors="surrogatepass") if isinstance(part, str) else part
        digest.update(len(data).to_bytes(8) + data)
    return digest.digest()


@dataclasses.dataclass(kw_only=True)
class Walk:
    dispatch: Callable[["Walk", Any, Mode], bytes]
    snapshot: Snapshot = dataclasses.field(default_factory=Snapshot)
    # The objects that other walks cover: their digests by id, and their classes.
    listed: dict[int, bytes] = dataclasses.field(default_factory=dict)
    listed_classes: set[type] = dataclasses.field(default_factory=set)
    listed_variables: set[object] = dataclasses.field(default_factory=set)  # ever bound to one
    own_package: str | None = None  # read as a user's, even if it is installed
    vouched: bool = False  # the user answers for the unreadable objects that a closure holds
    _done: dict[tuple[int, Mode], tuple[object, bytes]] = dataclasses.field(default_factory=dict)
    _open: dict[int, int] = dataclasses.field(default_factory=dict)  # the depth of each ancestor

    def is_library(self, module: object) -> bool:
        return package_of(module) != self.own_package and is_library(module)

    def read(self, value: object, mode: Mode, step: str = "") -> bytes:
        """Return the digest of a value. `step` says how its parent leads to it."""
        if (cls := type(value)) in _SCALARS:
            return _scalar(cls, value)
        if value is ABSENT:
            return b"absent"
        address = id(value)
        if address in self.listed:
            return self.listed[address]
        if address in self._open:
            return b"ancestor %d" % (len(self._open) - self._open[address])
        if known := self._done.get((address, mode)):
            return known[1]
        self._open[address] = len(self._open)
        try:
            digest = self.dispatch(self, value, mode)
        except Unreadable as error:
            error.steps.append(step)
            raise
        finally:
            del self._open[address]
        if cls is not tuple and cls is not frozenset:  # whether equal ones are shared is chance
            self._done[address, mode] = value, digest
        return digest

    def attempt(self, read: Callable[[], bytes], *, watch: bool = True) -> bytes:
        """Call `read`, and leave nothing watched if it fails or if `watch` is false."""
        rewind, done, keep = self.snapshot.mark(), len(self._done), False
        try:
            digest = read()
            keep = watch
            return digest
        finally:
            if not keep:
                rewind()
                self._forget_after(done)

    def unordered(self, members: Collection[object], mode: Mode) -> list[bytes]:
        """Return the digests of a set's members, which do not depend on the order of the set.

        The digest of an object in a cycle depends on where the walk entered the cycle. So each
        member is read as if it were the first. Classes are read once, in the order of their names.
        """
        for cls in sorted(set(map(type, members)), key=repr):
            self.read(cls, Mode.GLOBAL)
        done, digests = len(self._done), []
        for member in members:
            digests.append(self.read(member, mode, "{...}"))
            self._forget_after(done)
        return sorted(digests)

    def _forget_after(self, count: int) -> None:
        while len(self._done) > count:
            self._done.popitem()

    def attributes(self, value: object, skip: Collection[str] = ()) -> dict[str, Any]:
        """Watch an object's attributes, and return them."""
        found = dict(self.snapshot.items(self.snapshot.namespace(value)))
        for name in classes.slot_names(type(value)):
            found[name] = self.snapshot.attribute(value, name)
        return {name: found[name] for name in sorted(found, key=str) if name not in skip}

    def named(self, items: Iterable[tuple[str, object]], mode: Mode) -> bytes:
        """Return the digest of attributes, in the order given."""
        parts: list[bytes | str] = []
        for name, value in items:
            parts += str(name), self.read(value, mode, f".{name}")
        return combine(*parts)


# The functions that read a library's objects, by the package and name of a class in their MRO.
Readers = dict[str, Callable[[Walk, Any], bytes]]


def _scalar(cls: type, value: Any) -> bytes:
    if cls is str or cls is bytes:
        data = value if cls is bytes else value.encode(errors="surrogatepass")
        return b"%s:%s" % (cls.__name__.encode(), data)
    return b"#" + (hex(value) if cls is int else repr(value)).encode()

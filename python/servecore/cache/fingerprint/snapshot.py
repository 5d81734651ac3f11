"""What was seen while an object was read, for checking later that it has not changed."""

import types
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any

from servecore import _core

ABSENT = object()


class Snapshot:
    """Watch a thing *before* reading it, so that a change during the read shows in the next check.

    The structure is which objects refer to which. It may be rebuilt with equal contents, as lazy
    attributes are. A probe is a call whose result differs after a write in place.

    A snapshot keeps what it watches alive, except for `owner`, whose lifetime decides its own.
    """

    def __init__(self, owner: object = None) -> None:
        self._owner = None if owner is None else weakref.ref(owner)
        self._containers: list[tuple[Any, ...]] = []
        self._instances: list[tuple[Any, ...]] = []
        self._references: list[tuple[Any, ...]] = []
        self._probes: list[tuple[Any, ...]] = []
        self.written = False  # may be set from any thread, by something that saw a write
        self.expired = False  # the probes cannot be trusted, so the contents must be read again
        self.kept: list[object] = []  # objects that must live as long as this snapshot

    def is_current(self) -> bool:
        return (
            not (self.written or self.expired)
            and _core.same_structure(self._containers, self._instances, self._references)
            and _core.same_results(self._probes)
        )

    def saw_write(self) -> bool:
        return self.written or not _core.same_results(self._probes)

    def items(self, mapping: dict[Any, Any]) -> list[tuple[Any, Any]]:
        """Watch a dict, and return its items."""
        items = list(dict.items(mapping))
        self._containers.append((mapping, *chain.from_iterable(items)))
        return items

    def elements(self, values: list[Any]) -> list[Any]:
        """Watch a list, and return its elements."""
        elements = list.copy(values)
        self._containers.append((values, *elements))
        return elements

    def members(self, values: set[Any]) -> list[Any]:
        """Watch a set, and return its members. Equality would not tell 1 from 1.0."""
        members = list(set.__iter__(values))
        self.kept.append(members)
        self._probes.append((list(map(id, members)), _addresses, values))
        return members

    def item(self, mapping: dict[str, Any], name: str) -> Any:
        """Watch one item of a dict, and return it or ABSENT."""
        return self.reference(dict.get, mapping, name, ABSENT)

    def attribute(self, value: object, name: str) -> Any:
        """Watch one attribute, and return it or ABSENT."""
        if self._owner and self._owner() is value:
            return self.reference(_attribute_of_referent, self._owner, name)
        return self.reference(getattr, value, name, ABSENT)

    def cell(self, cell: types.CellType) -> Any:
        """Watch a closure's cell, and return its contents or ABSENT."""
        return self.reference(_cell_contents, cell)

    def namespace(self, value: object) -> dict[str, Any]:
        """Watch which class and which `__dict__` an object has, and return that dict."""
        if self._owner and self._owner() is value:
            self.attribute(value, "__class__")
            namespace = self.attribute(value, "__dict__")
            return {} if namespace is ABSENT else namespace
        if not type(value).__dictoffset__:
            return {}
        attributes: dict[str, Any] = object.__getattribute__(value, "__dict__")
        self._instances.append((value, type(value), attributes))
        return attributes

    def reference(self, function: Callable[..., Any], *args: object) -> Any:
        """Return `function(*args)`, and watch that it stays the same object."""
        result = function(*args)
        self._references.append((result, function, *args))
        return result

    def probe(self, function: Callable[..., Any], *args: object) -> Any:
        """Return `function(*args)`, and watch that it stays equal."""
        result = function(*args)
        self._probes.append((result, function, *args))
        return result

    def mark(self) -> Callable[[], None]:
        """Return a function that stops watching whatever is added from now on."""
        lists = self._containers, self._instances, self._references, self._probes
        lengths = [len(records) for records in lists]

        def rewind() -> None:
            for records, length in zip(lists, lengths, strict=True):
                del records[length:]

        return rewind


def _attribute_of_referent(reference: "weakref.ref[Any]", name: str) -> object:
    return getattr(reference(), name, ABSENT)


def _addresses(values: set[Any]) -> list[int]:
    return list(map(id, set.__iter__(values)))


def _cell_contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT

"""This process's registry of the classes that may appear in a tree.

An encoding names a class by its qualified name and fields. Once two classes have claimed one
name, it resolves to neither, and each gets a name that no other class or process will use.
"""

import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from servecore.values import classes, frameworks
from servecore.values.codec import Children, Codec, Refused, qualified_name

_Class = TypeVar("_Class", bound=type)

_lock = threading.RLock()
_by_class: weakref.WeakKeyDictionary[type, tuple[bytes, Codec]] = weakref.WeakKeyDictionary()
_by_name: weakref.WeakValueDictionary[bytes, type] = weakref.WeakValueDictionary()
_claimed: set[bytes] = set()  # outlives the classes, so that a successor is not taken for them

os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


def register_node(
    cls: _Class,
    flatten: Callable[[Any], Any] | None = None,
    unflatten: Callable[[Any], Any] | None = None,
) -> _Class:
    """Let instances of `cls` appear in requests and responses. Returns `cls`, so it can decorate.

    `flatten(instance)` returns any tree, and `unflatten(tree)` makes the instance again. Without
    them, an Enum goes by its value and any other class by its attributes. Subclasses are not
    included. Dataclasses and namedtuples need registering only in a process that reads one before
    it has written one.
    """
    if not isinstance(cls, type):
        raise TypeError(f"register_node takes a class, not {type(cls).__name__}")
    if cls in (dict, list, tuple, str, bytes, int, float, bool, type(None), np.ndarray):
        raise ValueError(f"{cls.__name__} is built in, and cannot be registered")
    if flatten is None and unflatten is None:
        with _lock:
            if cls not in _by_class:
                _register(cls, classes.default_codec(cls))
    elif callable(flatten) and callable(unflatten):
        _register(cls, Codec(lambda value: (flatten(value),), lambda parts: unflatten(parts[0])))
    else:
        raise TypeError("give register_node both flatten and unflatten functions, or neither")
    return cls


def split(value: object) -> tuple[bytes, Children, tuple[str, ...]] | str:
    """Return a value's name, children and their field names, or a str that says why not."""
    try:
        name, codec = _by_class.get(type(value)) or _discover(value)
        return name, codec.split(value), codec.fields
    except Refused as refusal:
        return str(refusal)


def resolve(name: bytes) -> Codec:
    """Return the codec for an untrusted name."""
    if builtin := frameworks.CODECS.get(name):
        return builtin
    if cls := _by_name.get(name):
        current_name, codec = _by_class[cls]
        if current_name == name:
            return codec
    raise LookupError(f"the class {name[:200]!r} is unknown or ambiguous here; see register_node")


def _discover(value: object) -> tuple[bytes, Codec]:
    if name := frameworks.name_for(value):
        return name, frameworks.CODECS[name]
    cls = type(value)
    if codec := classes.automatic_codec(cls):
        with _lock:
            return _by_class.get(cls) or _register(cls, codec)
    if isinstance(value, np.ma.MaskedArray):
        raise Refused("a masked array would lose its mask. Pass its data and mask separately.")
    raise Refused(
        f"{qualified_name(cls)} is not a tensor, string or number.\nConvert it (with "
        "numpy.asarray, say), register it with register_node, or pass key= to memoize."
    )


def _register(cls: type, codec: Codec) -> tuple[bytes, Codec]:
    name = f"{qualified_name(cls)}({','.join(codec.fields)})".encode(errors="surrogatepass")
    with _lock:
        if name in _claimed:
            if rival := _by_name.pop(name, None):
                _assign(rival, _unique(name), _by_class[rival][1])
            return _assign(cls, _unique(name), codec)
        _claimed.add(name)
        return _assign(cls, name, codec)


def _unique(name: bytes) -> bytes:
    return name + b"#" + os.urandom(12).hex().encode()


def _assign(cls: type, name: bytes, codec: Codec) -> tuple[bytes, Codec]:
    _by_name[name] = cls
    _by_class[cls] = name, codec
    return name, codec

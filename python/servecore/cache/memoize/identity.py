"""Tells apart the functions, instances and classes that have the same name."""

import functools
import hashlib
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from servecore import _core
from servecore.values.codec import qualified_name

TOKEN_BYTES = 16

# Keyed by id(). A token stored on the instance would be inherited by its copies and pickles.
_tokens: dict[int, tuple["weakref.ref[Any]", bytes]] = {}


def instance_token(instance: object) -> bytes:
    """Return random bytes that stay the same for as long as this object lives."""
    address = id(instance)
    known = _tokens.get(address)
    if known is not None and known[0]() is instance:
        return known[1]
    try:
        reference = weakref.ref(instance, functools.partial(_tokens.pop, address))
    except TypeError:
        raise TypeError(
            f"cannot tell instances of {qualified_name(type(instance))} apart, because they cannot "
            'be weakly referenced. Add "__weakref__" to its __slots__, or give memoize a version=.'
        ) from None
    fresh = reference, os.urandom(TOKEN_BYTES)
    if known is not None:
        _tokens[address] = fresh
    return _tokens.setdefault(address, fresh)[1]


def class_token(cls: object, *, versioned: bool) -> bytes:
    """Return the part of a key that stands for a first parameter named `cls`.

    In a static method, `cls` may be an ordinary value such as a class index, which is encoded.
    """
    if not isinstance(cls, type):
        return _core.encode(cls)
    return b"" if versioned else instance_token(cls)


def variant_of(function: Callable[..., Any]) -> tuple[object, ...]:
    """Return what a name omits: a partial's positional arguments, or a lambda's position."""
    parts: list[object] = []
    while isinstance(function, functools.partial):
        for argument in function.args:
            try:
                parts.append(hashlib.blake2b(_core.encode(argument)).digest())
            except (TypeError, ValueError):  # such as a model, which `version` identifies
                parts.append(None)
        function = function.func
    if getattr(function, "__name__", "") == "<lambda>":
        parts += function.__code__.co_positions()
    return tuple(parts)


def script_of(function: Callable[..., Any]) -> tuple[str, ...]:
    """Return the file name of a script that defines the function. Every script is "__main__"."""
    # While a spawned worker imports the script, its __main__ is still another module.
    script = sys.modules.get("__mp_main__") or sys.modules.get("__main__")
    path = getattr(script, "__file__", None)
    is_in_script = path and function_name(function).startswith("__main__.")
    return (os.path.basename(str(path)),) if is_in_script else ()


def function_name(function: Callable[..., Any]) -> str:
    """Return "module.qualname". A callable object goes by the name of its class."""
    while isinstance(function, functools.partial):
        function = function.func
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    return qualified_name(named)

"""Whose answer is it? Tokens that tell apart functions and instances with one name."""

import functools
import hashlib
import os
import weakref
from collections.abc import Callable
from typing import Any

from servecore import _core
from servecore.values.codec import qualified_name

TOKEN_BYTES = 16

# By address, and never on the instance itself, where a copy or a pickle would carry it along.
_tokens: dict[int, tuple["weakref.ref[Any]", bytes]] = {}


def instance_token(instance: object) -> bytes:
    """Return random bytes that stay the same for as long as this object lives."""
    address = id(instance)
    known = _tokens.get(address)
    if known is not None and known[0]() is instance:
        return known[1]
    try:
        held = weakref.ref(instance, functools.partial(_tokens.pop, address))
    except TypeError:
        raise TypeError(
            f"cannot tell instances of {qualified_name(type(instance))} apart, because they cannot "
            'be weakly referenced. Add "__weakref__" to its __slots__, or give memoize a version=.'
        ) from None
    fresh = held, os.urandom(TOKEN_BYTES)
    if known is not None:
        _tokens[address] = fresh
    return _tokens.setdefault(address, fresh)[1]


def class_token(cls: object, *, vouched: bool) -> bytes:
    """A parameter named `cls` may be a static method's class index, which counts by value."""
    if not isinstance(cls, type):
        return _core.encode(cls)
    return b"" if vouched else instance_token(cls)


def variant_of(function: Callable[..., Any]) -> tuple[object, ...]:
    """Return what a name leaves out: a partial's positional arguments, and a lambda's place."""
    parts: list[object] = []
    while isinstance(function, functools.partial):
        for argument in function.args:
            try:
                parts.append(hashlib.blake2b(_core.encode(argument)).digest())
            except (TypeError, ValueError):  # such as a model, which the version vouches for
                parts.append(None)
        function = function.func
    if getattr(function, "__name__", "") == "<lambda>":
        parts += function.__code__.co_positions()
    return tuple(parts)


def function_name(function: Callable[..., Any]) -> str:
    """Return "module.qualname", or that of the class for an object that is called."""
    while isinstance(function, functools.partial):
        function = function.func
    named: Any = function if hasattr(function, "__qualname__") else type(function)
    return qualified_name(named)

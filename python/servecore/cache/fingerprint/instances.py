"""The digest of `self`: its class, and the attributes that a method can reach."""

import inspect
from collections.abc import Callable
from typing import Any

from servecore.cache.fingerprint.bytecode import Use, is_write_only, uses_in
from servecore.cache.fingerprint.code import functions_in, read_item, read_variable
from servecore.cache.fingerprint.snapshot import ABSENT
from servecore.cache.fingerprint.walk import Mode, Unreadable, Walk, combine
from servecore.values import classes


def read_self(walk: Walk, instance: object, method: Callable[..., Any]) -> bytes:
    cls = type(instance)
    if isinstance(instance, type) or id(instance) in walk.listed:
        return walk.read(instance, Mode.HELD)
    uses, escapes = _uses_of_self(walk, instance, method)
    if classes.native_base(cls) is not object or (escapes and _has_library_base(walk, cls)):
        return read_variable(walk, id(instance), "self", instance, [Use("", "", ())], Mode.HELD)
    namespace, slots = walk.snapshot.namespace(instance), classes.slot_names(cls)
    if escapes:
        for name in [*walk.snapshot.probe(list, namespace), *slots]:
            uses.setdefault(name, [Use("", name, ())])
    parts: list[bytes | str] = [walk.read(cls, Mode.GLOBAL)]
    walk.listed[id(instance)] = b"self"  # so that an attribute which refers back to it stops there
    try:
        for name, used in sorted(uses.items()):
            if name in slots:
                value = getattr(instance, name, ABSENT)
                if not is_write_only(value, used):
                    value = walk.snapshot.attribute(instance, name)
                parts += name, read_variable(walk, name, name, value, used, Mode.HELD)
            else:
                parts += name, read_item(walk, namespace, name, used, Mode.HELD)
    except Unreadable as error:
        error.steps[-1] = error.steps[-1].replace(" -> ", ".")
        raise
    return combine("self", *parts)


def _has_library_base(walk: Walk, cls: type) -> bool:
    bases = [base for base in cls.__mro__ if base.__module__ not in ("builtins", "abc", "typing")]
    return any(walk.is_library(base.__module__) for base in bases)


def _uses_of_self(
    walk: Walk, instance: object, method: Callable[..., Any]
) -> tuple[dict[str, list[Use]], bool]:
    """Return the uses of each attribute, and whether `self` reaches code that was not followed."""
    cls, uses = type(instance), dict[str, list[Use]]()
    pending, seen = [method], {method}
    escapes = False
    while pending:
        function = pending.pop()
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None or not code.co_argcount or walk.is_library(function.__module__):
            escapes = True
            continue
        # A decorator receives `self` too. Those of libraries are taken not to look inside it.
        for layer in list(functions_in(function))[:-1]:
            escapes = escapes or not walk.is_library(layer.__globals__.get("__name__"))
        for use in uses_in(code):
            if use.scope == "global" and use.variable == "super":
                escapes = True
            if use.scope != "local" or use.variable != code.co_varnames[0]:
                continue
            if not use.attributes or use.attributes[0] in ("__dict__", "__getattribute__"):
                escapes = True
                continue
            name = use.attributes[0]
            uses.setdefault(name, []).append(use.of_attribute())
            member = inspect.getattr_static(cls, name, ABSENT)
            if isinstance(member, staticmethod | classmethod) or inspect.ismemberdescriptor(member):
                continue
            if (found := next(functions_in(member), None)) is None:
                is_dynamic = member is ABSENT and hasattr(cls, "__getattr__")
                escapes = escapes or is_dynamic or hasattr(type(member), "__get__")
            elif found not in seen:
                seen.add(found)
                pending.append(found)
    return uses, escapes

"""The digests of functions and classes, with the variables that their code uses."""

import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

from servecore.cache.fingerprint.bytecode import Use, instructions_of, is_write_only, uses_in
from servecore.cache.fingerprint.origin import version_of
from servecore.cache.fingerprint.snapshot import ABSENT
from servecore.cache.fingerprint.walk import Mode, Unreadable, Walk, combine
from servecore.extras import package_of

_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE
_KIND_FLAGS = 0x2AC  # *args, **kwargs, generator, coroutine and async generator
_MODULE_PATHS = ("__file__", "__name__")
_WHOLE = [Use("", "", ())]


def library_name(module: object, name: str) -> bytes:
    return combine("library", str(module), name, version_of(package_of(module)))


def is_found_by_name(value: Any) -> bool:
    """Whether the value's module and qualified name lead to it, as pickle requires."""
    try:
        found: Any = sys.modules[value.__module__]
        return functools.reduce(getattr, value.__qualname__.split("."), found) is value
    except (AttributeError, KeyError):
        return False


def read_code(walk: Walk, code: CodeType) -> bytes:
    counts = code.co_posonlyargcount, code.co_argcount, code.co_kwonlyargcount
    parts: list[bytes | str] = [str((counts, code.co_flags & _KIND_FLAGS, code.co_varnames))]
    for operation, argument in instructions_of(code):
        parts += operation, walk.read(argument, Mode.COPY)
    return combine("code", code.co_exceptiontable, *parts)


def read_function(walk: Walk, function: FunctionType, mode: Mode) -> bytes:
    # A decorator's wrapper takes the name of what it wraps, but keeps its own globals.
    home = function.__globals__.get("__name__")
    is_library = walk.is_library(home)
    if package_of(home) == "servecore" and hasattr(function, "cache_info"):
        return read_memoized(walk, function, mode)
    if is_library and walk.is_library(function.__module__) and is_found_by_name(function):
        return library_name(function.__module__, function.__qualname__)

    code = walk.snapshot.attribute(function, "__code__")
    uses = group((use.scope, use.variable, use) for use in uses_in(code))
    held = Mode.GLOBAL if mode is Mode.GLOBAL and is_library else Mode.HELD
    parts = [read_code(walk, code), walk.read(function.__doc__, mode)]
    if mode is not Mode.LISTED:
        parts.append(function.__name__.encode())
    # As with the globals, what a global function holds need not be readable. Its code still counts.
    vouched, walk.vouched = walk.vouched, walk.vouched or mode is Mode.GLOBAL
    try:
        for name in ("__defaults__", "__kwdefaults__"):
            parts.append(_read_defaults(walk, function, name, uses, held))
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            value, used = walk.snapshot.cell(cell), uses.get(("local", name), _WHOLE)
            parts.append(read_variable(walk, id(cell), name, value, used, held))
    finally:
        walk.vouched = vouched
    if is_library:
        return combine("function", library_name(home, code.co_qualname), *parts)
    namespace = function.__globals__
    for (scope, name), used in uses.items():
        if scope == "global" and name not in _MODULE_PATHS:
            parts.append(read_item(walk, namespace, name, used, Mode.GLOBAL))
    return combine("function", *parts, _read_own_attributes(walk, vars(function), [code]))


def read_memoized(walk: Walk, wrapper: Any, mode: Mode) -> bytes:
    spec = wrapper.cache_info.__self__.spec
    listed = (spec.version, spec.depends_on) if spec.version or spec.depends_on else None
    wrapped = walk.read(wrapper.__wrapped__, mode)
    return combine(wrapped, walk.read(listed, Mode.LISTED, ".depends_on")) if listed else wrapped


def _read_defaults(
    walk: Walk, function: FunctionType, kind: str, uses: dict[Any, list[Use]], mode: Mode
) -> bytes:
    code, defaults = function.__code__, walk.snapshot.attribute(function, kind) or ()
    if isinstance(defaults, dict):
        items = walk.snapshot.items(defaults)
    else:
        items = list(zip(code.co_varnames[: code.co_argcount][::-1], defaults[::-1], strict=False))
    parts: list[bytes | str] = []
    for name, value in items:
        used = uses.get(("local", name), _WHOLE)
        parts += name, read_variable(walk, (id(function), name), name, value, used, mode)
    return combine(*parts)


def group(uses: Iterable[tuple[str, str, Use]]) -> dict[tuple[str, str], list[Use]]:
    grouped = defaultdict(list)
    for scope, name, use in uses:
        grouped[scope, name].append(use)
    return grouped


def read_item(
    walk: Walk, namespace: dict[str, Any], name: str, uses: list[Use], mode: Mode
) -> bytes:
    """Digest a variable that is in a dict."""
    value = namespace.get(name, ABSENT)
    if not is_write_only(value, uses):
        value = walk.snapshot.item(namespace, name)
    return read_variable(walk, (id(namespace), name), name, value, uses, mode)


def read_variable(
    walk: Walk, place: object, name: str, value: object, uses: list[Use], mode: Mode
) -> bytes:
    """Digest a variable that some code uses. `place` tells it from every other variable.

    One that the code only writes to cannot affect an answer, and must not make each call miss.
    """
    if isinstance(value, ModuleType):
        return _read_module(walk, value, uses)
    if is_write_only(value, uses):
        return b"written"
    if id(value) in walk.listed:
        walk.listed_variables.add(place)
    elif place in walk.listed_variables:  # it is now bound to a listed object's successor
        mode = Mode.LISTED
    elif type(value) in walk.listed_classes and type(value).__module__ != "builtins":
        mode = Mode.HELD  # the same, if that happened before the first call
    return _read_held(walk, name, value, mode)


def read_argument(walk: Walk, name: str, value: object, mode: Mode) -> bytes:
    """Digest an argument that a partial holds."""
    return combine(name, _read_held(walk, f"argument {name}", value, mode))


def _read_held(walk: Walk, name: str, value: object, mode: Mode) -> bytes:
    try:
        return walk.attempt(lambda: walk.read(value, mode, f" -> {name}"))
    except Unreadable as error:
        if walk.vouched or mode is Mode.GLOBAL:
            return combine("unread", type(value).__name__)
        error.in_variable = True
        raise


def _read_module(walk: Walk, module: ModuleType, uses: list[Use]) -> bytes:
    """Of a user's module, only the attributes that the code names are read."""
    if walk.is_library(module.__name__):
        return library_name(module.__name__, "")
    named = group(("", use.attributes[0], use.of_attribute()) for use in uses if use.attributes)
    parts = [
        read_item(walk, vars(module), name, used, Mode.GLOBAL) for (_, name), used in named.items()
    ]
    return combine("module", module.__name__, *parts)


def behind(view: MappingProxyType[str, Any]) -> Any:
    """Return the mapping that a read-only view shows."""
    return gc.get_referents(view)[0]


def read_class(walk: Walk, cls: type) -> bytes:
    if not cls.__flags__ & _HEAP_TYPE or walk.is_library(cls.__module__):
        return library_name(cls.__module__, cls.__qualname__)
    namespace = behind(vars(cls))
    codes = [each.__code__ for member in namespace.values() for each in functions_in(member)]
    bases = [walk.read(base, Mode.GLOBAL) for base in cls.__bases__]
    return combine("class", cls.__name__, _read_own_attributes(walk, namespace, codes), *bases)


def _read_own_attributes(walk: Walk, namespace: dict[str, Any], codes: list[CodeType]) -> bytes:
    """Digest the attributes of a class or function, apart from the tallies that its code keeps."""
    uses = group(
        ("", name, Use("", name, use.attributes[at + 1 :], use.action))
        for code in codes
        for use in uses_in(code)
        for at, name in enumerate(use.attributes)
    )
    kept = []
    for name, value in sorted(walk.snapshot.items(namespace), key=lambda item: item[0]):
        used = uses.get(("", name), _WHOLE)
        if is_write_only(value, used) and all(use.action != "assign" for use in used):
            continue
        # Python and libraries keep their own records under such names, some of them lazily.
        is_record = name.startswith(("__", "_abc_", "_sklearn_")) and not any(functions_in(value))
        if not is_record and not name.startswith(("__annotate", "__wrapped__")):
            kept.append((name, value))
    return walk.named(kept, Mode.GLOBAL)


def functions_in(member: object) -> Iterator[FunctionType]:
    """Yield the functions behind an attribute of a class, through properties and decorators."""
    inner: list[object] = []
    if isinstance(member, FunctionType):
        yield member
        inner = [vars(member).get("__wrapped__")]
    elif isinstance(member, property):
        inner = [member.fget]
    elif isinstance(member, staticmethod | classmethod):
        inner = [member.__func__]
    elif isinstance(member, functools.cached_property):
        inner = [member.func]
    for each in inner:
        yield from functions_in(each)

"""Describes a function's parameters to the native call site, which turns calls into keys."""

import dataclasses
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterable
from types import MethodDescriptorType, MethodType, WrapperDescriptorType
from typing import Any

from servecore import _core
from servecore.cache.fingerprint.dependencies import DependsOn
from servecore.cache.memoize.identity import (
    TOKEN_BYTES,
    class_token,
    function_name,
    instance_token,
    script_of,
    variant_of,
)

Model = str | Callable[[Any], str]
Version = str | int | Callable[[Any], str | int]

_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class UnknownDefault:
    """Replaces a default that a decorator may have overridden. It equals no real argument."""


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Parameter:
    name: str
    by_keyword: bool
    has_default: bool
    default: object
    opaque_default: bool  # it cannot be encoded, so it is recognized by identity


@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class CallSpec:
    """How to make a key from a call. Frozen, because the native call site borrows its fields."""

    name: str
    parameters: tuple[Parameter, ...]
    positional: int  # how many of the parameters may be given by position
    args_name: str | None
    kwargs_name: str | None
    is_method: bool
    ignore: frozenset[str]
    key: Callable[..., Any] | None
    rows: tuple[tuple[str, ...], str | None] | None = None  # the split arguments, and the mask
    copy: bool
    model: Model
    version: Version | None
    depends_on: DependsOn | None
    instance_token: Callable[[object], bytes] | None
    variant: tuple[object, ...]  # tells apart versioned functions that have the same name
    identity: bytes = b""

    def with_identity(self) -> "CallSpec":
        """Return a copy with an identity: reproducible if answers may be shared, or else random."""
        if self.version is None and self.depends_on is None:
            return dataclasses.replace(self, identity=os.urandom(TOKEN_BYTES))
        # A key holds the arguments' values but not their names, so the identity covers the names.
        names = [parameter.name for parameter in self.parameters]
        layout = (names, self.args_name, self.kwargs_name, sorted(self.ignore), self.key is None)
        owner = [None if callable(name) else str(name) for name in (self.model, self.version)]
        described = _core.encode((self.name, owner, self.variant, layout, self.rows))
        identity = hashlib.blake2b(described, digest_size=TOKEN_BYTES).digest()
        return dataclasses.replace(self, identity=identity)

    def instance_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """Return a call's `self` or `cls`, or None if the function is not a method."""
        if not self.is_method:
            return None
        return self.as_instance(args[0] if args else kwargs[self.parameters[0].name])

    def as_instance(self, first: object) -> object:
        """In a static method, `cls` may be an ordinary value, which is no instance."""
        return first if isinstance(first, type) or self.parameters[0].name == "self" else None

    def check_names(self, option: str, names: Iterable[str]) -> None:
        known = [parameter.name for parameter in self.parameters]
        for name in names:
            if not isinstance(name, str):
                raise TypeError(f"{option} takes names of parameters, not {type(name).__name__}")
            if name not in known and name != self.args_name and self.kwargs_name is None:
                raise ValueError(
                    f"{option} names {name!r}, but the parameters of {self.name} are {known}"
                )


def describe(
    function: Callable[..., Any],
    *,
    model: Model | None,
    version: Version | None,
    ignore: str | Iterable[str],
    depends_on: DependsOn | None = None,
    key: Callable[..., Any] | None = None,
    copy: bool = True,
) -> CallSpec:
    _check_function(function)
    if key is not None and not callable(key):
        raise TypeError(f"key must be a function of the arguments, not {type(key).__name__}")
    declared = _parameters_of(function)
    variadic = {p.kind: p.name for p in declared if p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    positional = [p.name for p in declared if p.kind <= p.POSITIONAL_OR_KEYWORD]
    name = function_name(function)
    is_method = _is_method(function, positional)
    if not is_method and (callable(model) or callable(version)):
        raise TypeError(f"model and version may be functions of self, but {name} is not a method")
    if not is_method and callable(depends_on):
        raise TypeError(f"depends_on may be a function of self, but {name} is not a method")
    is_shareable = version is not None or depends_on is not None

    spec = CallSpec(
        name=name,
        parameters=tuple(_parameter(p) for p in declared if p.kind not in variadic),
        positional=len(positional),
        args_name=variadic.get(inspect.Parameter.VAR_POSITIONAL),
        kwargs_name=variadic.get(inspect.Parameter.VAR_KEYWORD),
        is_method=is_method,
        ignore=frozenset([ignore] if isinstance(ignore, str) else ignore),
        key=key,
        copy=bool(copy),
        model=name if model is None else model,
        version=version,
        depends_on=depends_on,
        instance_token=_token_function(positional[0], is_shareable) if is_method else None,
        variant=_variant(function, model, version, depends_on),
    )
    spec.check_names("ignore", spec.ignore)
    return spec


def _parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Return a function's parameters, looking through decorators that forward *args or **kwargs.

    Such a decorator may supply other defaults, so the inner function's become `UnknownDefault`.
    """
    try:
        outer = list(inspect.signature(function, follow_wrapped=False).parameters.values())
    except ValueError:  # some built-in functions have no signature
        outer = list(_ANY_ARGUMENTS.parameters.values())
    named = [p.name for p in outer if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    if len(named) == len(outer) or not hasattr(function, "__wrapped__"):
        return outer
    wrapped = function.__wrapped__
    inner = _parameters_of(MethodType(wrapped, function) if inspect.ismethod(function) else wrapped)
    if [p.name for p in inner[: len(named)]] != named:
        return outer
    return [p if p.default is p.empty else p.replace(default=UnknownDefault) for p in inner]


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def is_async_generator(function: Callable[..., Any]) -> bool:
    return any(map(inspect.isasyncgenfunction, (function, type(function).__call__)))


def is_generator(function: Callable[..., Any]) -> bool:
    """Whether it is a generator function, async or not."""
    candidates = (function, type(function).__call__)
    return is_async_generator(function) or any(map(inspect.isgeneratorfunction, candidates))


def _check_function(function: object) -> None:
    if isinstance(function, staticmethod | classmethod | property):
        raise TypeError(f"put @{type(function).__name__} above the memoize decorator, not below it")
    if not callable(function):
        raise TypeError(
            f"memoize decorates a function, not {type(function).__name__}. "
            'Options go by keyword, as in memoize(model="name").'
        )


def _variant(
    function: Callable[..., Any],
    model: Model | None,
    version: Version | None,
    depends_on: DependsOn | None,
) -> tuple[object, ...]:
    kind = ("stream",) if is_generator(function) else ()  # its entries have another layout
    if depends_on is not None:
        return (*kind, "depends_on")  # the code is in each key, and a lambda's position must not be
    if version is None:
        return ()
    return (*kind, *variant_of(function), *(script_of(function) if model is None else ()))


def _token_function(first: str, is_shareable: bool) -> Callable[[object], bytes] | None:
    """Return the function that maps `self` or `cls` to its part of the key, if it has a part."""
    if first == "cls":
        return functools.partial(class_token, versioned=is_shareable)
    return None if is_shareable else instance_token


def _is_method(function: Callable[..., Any], positional: list[str]) -> bool:
    """Whether the first parameter is `self` or `cls`, which is keyed by identity, not by value."""
    if isinstance(function, MethodDescriptorType | WrapperDescriptorType):
        return False  # the `self` of `str.upper` is a value
    scope = getattr(function, "__qualname__", "").rpartition(".")[0]
    in_class = scope != "" and not scope.endswith("<locals>")
    return in_class and not inspect.ismethod(function) and positional[:1] in (["self"], ["cls"])


def _parameter(declared: inspect.Parameter) -> Parameter:
    try:
        _core.check_encodable(declared.default)
        opaque = False
    except (TypeError, ValueError):
        opaque = True
    return Parameter(
        name=declared.name,
        by_keyword=declared.kind is not inspect.Parameter.POSITIONAL_ONLY,
        has_default=declared.default is not inspect.Parameter.empty,
        default=declared.default,
        opaque_default=opaque,
    )

"""Checks the names given to `memoize_rows`, and takes its rows out of a call's shared key."""

import dataclasses
import difflib
import functools
import inspect
from collections.abc import Callable
from typing import Any

from servecore.cache.memoize.call_spec import CallSpec


def split_spec(
    spec: CallSpec, function: Callable[..., Any], names: tuple[str, ...], mask: str | None
) -> CallSpec:
    """Return a copy for `memoize_rows`, which encodes only what all of a call's rows share."""
    declared = [parameter.name for parameter in spec.parameters]
    _check_spelling(spec, names, declared)
    if isinstance(function, functools.partial) and hasattr(function.func, "__wrapped__"):
        _check_partial(spec, function, names)
    if mask is not None and not _is_only_an_entry(spec, mask, declared):
        names = (*names, mask)
    spec.check_names("memoize_rows", names)
    if unsplittable := set(names) & {spec.args_name, spec.kwargs_name, *spec.ignore}:
        raise ValueError(f"{unsplittable.pop()} is variadic or ignored, and cannot be split")
    return dataclasses.replace(
        spec,
        rows=(tuple(dict.fromkeys(names)), mask),
        ignore=spec.ignore.union(names),
        key=None if spec.key is None else functools.partial(_share_nothing, spec.key),
    )


def _is_only_an_entry(spec: CallSpec, mask: object, declared: list[str]) -> bool:
    """Whether the mask cannot be an argument, but is named as a BatchEncoding's masks are."""
    is_entry = isinstance(mask, str) and mask.endswith("attention_mask")
    return is_entry and mask not in declared and spec.kwargs_name is None


def _check_spelling(spec: CallSpec, names: tuple[str, ...], declared: list[str]) -> None:
    """A function with **kwargs accepts any name, but a near miss of a required one is a mistake."""
    if spec.kwargs_name is None or set(names) & set(declared):
        return
    required = [p.name.lower() for p in spec.parameters if not p.has_default]
    for name in names:
        if difflib.get_close_matches(name.lower(), required, cutoff=0.8):
            raise _wrong_name(spec, name, declared)


def _check_partial(spec: CallSpec, function: Callable[..., Any], names: tuple[str, ...]) -> None:
    """A partial of a decorated function hides its parameters from `spec`, but not from inspect."""
    parameters = inspect.signature(function).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
        known = [*parameters, *(parameter.name for parameter in spec.parameters)]
        for name in names:
            if name not in known:
                raise _wrong_name(spec, name, list(parameters))


def _wrong_name(spec: CallSpec, name: str, declared: list[str]) -> ValueError:
    return ValueError(
        f"memoize_rows names {name!r}, but the parameters of {spec.name} are {declared}"
    )


def _share_nothing(key: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    """The shared part of a call with `key=`, whose trees stand for all of the arguments."""

"""Chooses how to read each object, and reads containers and ordinary instances."""

import contextlib
import copyreg
import dataclasses
import enum
import functools
import os
import pickle
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from servecore import _core
from servecore.cache.fingerprint import code
from servecore.cache.fingerprint.arrays import read_array, read_encoded
from servecore.cache.fingerprint.files import digest_path
from servecore.cache.fingerprint.instances import read_self
from servecore.cache.fingerprint.libraries import boosters, sklearn, tokenizers, torch
from servecore.cache.fingerprint.walk import Mode, Unreadable, Walk, combine
from servecore.extras import package_of
from servecore.values import classes
from servecore.values.codec import qualified_name

_READERS = torch.READERS | tokenizers.READERS | boosters.READERS | sklearn.READERS
# A library's object that is named as a global is read if it is one of these. LangChain's prompts,
# chains and chat models are pydantic models.
_MODELS = (
    *("sklearn.BaseEstimator", "transformers.Pipeline", "transformers.PushToHubMixin"),
    "pydantic.BaseModel",
)
# Attributes that hold an address, a path or a record of past calls, and never affect an answer.
_SKIPPED = {
    "langchain_core": ("_serialized",),
    "scipy": ("_has_canonical_format", "_has_sorted_indices"),
    "sklearn": ("_stop_words_id", "_transformers_feature_names_out"),
    "transformers": ("name_or_path", "_name_or_path", "_commit_hash", "call_count"),
    "sentence_transformers": torch.MODEL_CARD,
    "typing": ("__orig_class__",),
}
# These packages' objects keep lazy state in their attributes, so they are read as the codec does.
_VALUE_PACKAGES = {"pandas", "polars", "pyarrow", "PIL", "jax", "jaxlib", "cupy", "fractions"}
# The objects of these modules coordinate or report, and hold nothing that an answer depends on.
_STATELESS_MODULES = (
    *("_thread", "threading", "asyncio.locks", "multiprocessing.synchronize"),
    *("concurrent.futures.thread", "concurrent.futures.process", "logging"),
)
_STATELESS_CLASSES = ("builtins.NoneType", "itertools.count", "servecore.CacheBase")
# Native objects of these packages are replaced, and never changed in place.
_IMMUTABLE_PACKAGES = {"sklearn", "_loss", "scipy", "re", "datetime", "decimal", "zoneinfo"}
_BUILTIN_BASES: dict[type, Callable[[Any], object]] = {
    str: str.__str__,
    bytes: bytes.__bytes__,
    int: int.__int__,
    float: float.__float__,
}
_DESCRIPTORS = (
    types.MemberDescriptorType,
    types.GetSetDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)


def fingerprint(*things: object) -> str:
    """Return a digest of contents, which is equal in every process for equal contents.

    It takes files and folders (as a `Path`), trees of values, PyTorch modules, tokenizers, fitted
    estimators, functions, classes, and objects that are made of those. An object whose contents
    cannot be read raises `TypeError`.
    """
    parts = []
    for index, thing in enumerate(things):
        walk = Walk(dispatch=dispatch)
        parts.append(digest_root(f"things[{index}]", walk.read, thing, Mode.LISTED))
    return combine(*parts).hex()


def digest_root(name: str, read: Callable[..., bytes], *args: object) -> bytes:
    """Return `read(*args)`. If something is unreadable, the error says where under `name` it is."""
    try:
        return read(*args)
    except Unreadable as error:
        advice = (
            "Take sc.fingerprint(Path(...)) of its file as you load it, and use that instead. For "
            "a remote service, use the name and settings of its model."
        )
        if error.in_variable:
            advice = "To vouch for it, give memoize a version= as well."
        path = name + "".join(reversed(error.steps))
        raise TypeError(f"cannot fingerprint {path}: {error.reason} {advice}") from None
    except RecursionError:
        raise ValueError(f"cannot fingerprint {name}: it is nested too deeply") from None


def dispatch(walk: Walk, value: Any, mode: Mode) -> bytes:
    cls = type(value)
    if cls in (tuple, list, dict, set, frozenset):
        return _read_builtin(walk, value, cls, mode)
    if cls is np.ndarray or cls is np.memmap:
        return combine(cls.__name__, read_array(walk, value, mode))
    if issubclass(cls, np.generic):
        return combine(cls.__name__, read_array(walk, np.asarray(value), Mode.COPY))
    if issubclass(cls, Path) and mode is Mode.LISTED:
        return digest_path(os.fspath(value), walk.snapshot)
    if issubclass(cls, os.PathLike) and package_of(cls) == "pathlib":
        return combine("path", os.fspath(value))
    if (digest := _read_code(walk, value, mode)) is not None:
        return digest
    names = [f"{package_of(base)}.{base.__name__}" for base in cls.__mro__]
    if "servecore.Proxy" in names:  # from `Cache.wrap`
        return walk.read(value.__wrapped__, mode)
    class_digest = walk.read(cls, Mode.GLOBAL)
    if _is_stateless(cls, names):
        return class_digest
    read = functools.partial(_read_object, walk, value, mode, names)
    if mode is not Mode.GLOBAL:
        return combine(class_digest, read())
    is_model = any(name in _READERS or name in _MODELS for name in names)
    if is_model or not walk.is_library(cls.__module__) or _is_value(value):
        with contextlib.suppress(Unreadable):
            return combine(class_digest, walk.attempt(read))
    return class_digest


def _read_object(walk: Walk, value: Any, mode: Mode, names: list[str]) -> bytes:
    """`names` are those of the classes in the object's MRO."""
    if reader := next((_READERS[name] for name in names if name in _READERS), None):
        return reader(walk, value)
    if "sklearn.BaseEstimator" in names and walk.is_library(type(value).__module__):
        mode = mode if mode is Mode.COPY else Mode.FITTED
    packages = {package_of(name) for name in names}
    if packages & _VALUE_PACKAGES and _is_value(value):
        return read_encoded(walk, value, mode)
    return _read_instance(walk, value, mode, packages)


def _is_stateless(cls: type, names: list[str]) -> bool:
    if cls.__name__ in ("local", "_local"):
        return False
    return cls.__module__ in _STATELESS_MODULES or any(name in _STATELESS_CLASSES for name in names)


def _is_value(value: object) -> bool:
    """Whether the cache could store it, or it is one of the usual kinds of constant."""
    cls = type(value)
    if issubclass(cls, dict | list | tuple | enum.Enum) or dataclasses.is_dataclass(cls):
        return True
    if cls.__module__ in ("re", "string", "collections", "builtins", "types", "argparse"):
        return True
    try:
        _core.check_encodable(value)
    except (TypeError, ValueError):
        return False
    return True


def _read_code(walk: Walk, value: Any, mode: Mode) -> bytes | None:
    """Digest a function, a class or something that wraps one. Return None for anything else."""
    cls = type(value)
    if cls is types.FunctionType:
        return code.read_function(walk, value, mode)
    if cls is types.CodeType:
        return code.read_code(walk, value)
    if issubclass(cls, type):
        return code.read_class(walk, value)
    if issubclass(cls, types.ModuleType):
        if walk.is_library(value.__name__):
            return code.library_name(value.__name__, "")
        members = [item for item in walk.snapshot.items(vars(value)) if item[0][:2] != "__"]
        return walk.named(members, Mode.GLOBAL)
    if cls is types.MethodType:
        if mode is Mode.GLOBAL or type(value.__func__) is not types.FunctionType:
            owner = walk.read(value.__self__, _held(mode), ".__self__")
        else:
            owner = read_self(walk, value.__self__, value.__func__)
        return combine("method", walk.read(value.__func__, mode), owner)
    if issubclass(cls, functools.partial) and hasattr(value, "cache_info"):
        return code.read_memoized(walk, value, mode)
    if cls is functools.partial:
        bound = [*enumerate(value.args), *walk.snapshot.items(value.keywords)]
        parts = [code.read_argument(walk, str(name), each, _held(mode)) for name, each in bound]
        return combine("partial", walk.read(value.func, mode, ".func"), *parts)
    if cls in (staticmethod, classmethod, functools._lru_cache_wrapper):
        return combine(cls.__name__, walk.read(value.__wrapped__, mode))
    if cls is functools.cached_property:
        return walk.read(value.func, mode)
    if cls is property:
        return walk.read((value.fget, value.fset), mode)
    if cls in _DESCRIPTORS:
        return combine("descriptor", value.__qualname__)
    if cls in (types.BuiltinFunctionType, types.MethodWrapperType):
        name = code.library_name(getattr(value, "__module__", None) or "builtins", value.__name__)
        if getattr(value, "__module__", None):
            return name
        return combine(name, walk.read(value.__self__, _held(mode), ".__self__"))
    if _is_library_singleton(walk, value):
        return code.library_name(value.__module__, value.__qualname__)
    return None


def _is_library_singleton(walk: Walk, value: Any) -> bool:
    """Whether it is a library's function of some other type, such as a ufunc."""
    return callable(value) and code.is_found_by_name(value) and walk.is_library(value.__module__)


def _held(mode: Mode) -> Mode:
    return Mode.HELD if mode is Mode.LISTED else mode


def _read_builtin(walk: Walk, value: Any, base: type, mode: Mode) -> bytes:
    """Digest what an object holds by virtue of a built-in base class."""
    snapshot, is_live = walk.snapshot, mode is not Mode.COPY
    parts: list[bytes] = []
    if issubclass(base, dict):
        items = snapshot.items(value) if is_live else list(dict.items(value))
        if base is OrderedDict:  # its order is kept apart from the dict's
            if is_live:
                snapshot.probe(list, value)
            items = list(OrderedDict.items(value))
        elif base is defaultdict:
            parts.append(walk.read(value.default_factory, mode, ".default_factory"))
        for key, item in items:
            step = f'["{key}"]' if type(key) is str else "[...]"
            parts += walk.read(key, _held(mode), step), walk.read(item, mode, step)
    elif base is set or base is frozenset:
        members = snapshot.members(value) if base is set and is_live else value
        parts = walk.unordered(members, mode)
    elif base is list or base is tuple:
        elements = snapshot.elements(value) if base is list and is_live else base.__iter__(value)
        parts = [walk.read(each, mode, f"[{at}]") for at, each in enumerate(elements)]
    elif base is not object:
        parts = [walk.read(_BUILTIN_BASES[base](value), mode)]
    return combine(base.__name__, *parts)


def _read_instance(walk: Walk, value: Any, mode: Mode, packages: set[str]) -> bytes:
    cls = type(value)
    if issubclass(cls, enum.Enum):
        return walk.read((value._name_, value._value_), mode)
    if issubclass(cls, weakref.ref):
        return walk.read(value(), _held(mode), "()")
    if cls is types.MappingProxyType:
        return walk.read(code.behind(value), mode)
    if issubclass(cls, np.dtype):
        return combine(repr(value))
    if "typing" in packages and cls.__module__ == "typing":
        return combine(repr(value))
    base = classes.native_base(cls)
    if base is types.SimpleNamespace:
        base = object
    if base not in (object, dict, OrderedDict, defaultdict, list, tuple, set, *_BUILTIN_BASES):
        return _read_native(walk, value, mode, packages)
    is_record = base is not object or dataclasses.is_dataclass(cls)
    skip = [name for package in packages for name in _SKIPPED.get(package, ())]
    attributes = walk.attributes(value, skip).items()
    return combine(
        _read_builtin(walk, value, base, mode),
        walk.named(attributes, mode if is_record else _held(mode)),
    )


def _read_native(walk: Walk, value: Any, mode: Mode, packages: set[str]) -> bytes:
    """Digest the state that an extension type would give to pickle. Nothing is rebuilt from it."""
    if mode is not Mode.COPY and not packages & _IMMUTABLE_PACKAGES:
        walk.snapshot.probe(_native_state, value)
    cls = type(value)
    try:
        reduce = copyreg.dispatch_table.get(cls)
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception as error:
        raise Unreadable(f"{qualified_name(cls)} keeps its state out of reach ({error}).") from None
    if isinstance(reduced, str):  # the name of a global
        module = getattr(value, "__module__", None) or cls.__module__
        if hasattr(value, "__wrapped__"):
            return walk.read(value.__wrapped__, mode)
        if not walk.is_library(module):
            raise Unreadable(f"{qualified_name(cls)} gives only its name.")
        return code.library_name(module, reduced)
    parts = (*reduced[:3], *[each and list(each) for each in reduced[3:5]])
    return walk.attempt(lambda: walk.read(parts, Mode.COPY, ".__reduce__()"), watch=False)


def _native_state(value: object) -> bytes | None:
    """Only for noticing a change: these bytes are no part of a digest, and are never loaded."""
    try:
        return pickle.dumps(value)
    except Exception:  # it may hold a lambda, which the slower walk can read
        with contextlib.suppress(Unreadable):
            return Walk(dispatch=dispatch).read(value, Mode.COPY)
        return None

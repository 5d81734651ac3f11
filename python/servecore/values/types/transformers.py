"""transformers' BatchEncoding, BatchFeature, ModelOutput, GenerationConfig and key-value caches.

Each is stored as its attributes, and rebuilt without calling `__init__`. One of the library's own
classes is named in the encoding, and found among the modules that are already imported.
"""

import collections
import contextlib
import json
import re
import weakref
from typing import Any

from servecore.extras import imported
from servecore.values.checks import library, require, typed
from servecore.values.codec import Children, Codec, UnsupportedValue, dereference, qualified_name

_BASES = {
    *("BatchEncoding", "BatchFeature", "ModelOutput", "GenerationConfig"),
    "BaseWatermarkingConfig",
}
# Only these exact classes: other caches rely on fixed addresses, streams or quantizers.
_CACHES = {"DynamicCache", "EncoderDecoderCache", "DynamicLayer", "DynamicSlidingWindowLayer"}
_RANGES = re.compile(rb'(?<="sequence_ranges":\{)(?:"\d+":\{[^{}]*\},?)+')
_PER_TOKEN = (
    "ids",
    "type_ids",
    "tokens",
    "words",
    "offsets",
    "special_tokens_mask",
    "attention_mask",
)


def name_for(value: object) -> bytes | None:
    cls = type(value)
    if _is_own(cls) and _is_supported(cls) and _find_class(cls.__module__, cls.__name__) is cls:
        return b"transformers.object"
    if "Cache" in _own_bases(cls):
        raise _cache_refusal(qualified_name(cls))
    return None


def codec_for_class(cls: type) -> Codec | None:
    if _is_own(cls):  # registering one overrides `name_for`, and stores it as its attributes
        return None
    if not _own_bases(cls) & _BASES or any(vars(base).get("__slots__") for base in cls.__mro__):
        return None
    class_ref = weakref.ref(cls)
    return Codec(
        _split, lambda children: _rebuild(dereference(class_ref), *children), may_borrow=True
    )


def _is_own(cls: type) -> bool:
    return cls.__module__.startswith("transformers.")


def _own_bases(cls: type) -> set[str]:
    return {base.__name__ for base in cls.__mro__ if _is_own(base)}


def _is_supported(cls: type) -> bool:
    return cls.__name__ in _CACHES or bool(_own_bases(cls) & _BASES)


def _find_class(module: str, name: str) -> Any:
    """`getattr` would make one of the library's lazy modules import the name."""
    return getattr(imported(module), "__dict__", {}).get(name)


def _own_class(module: Any, name: Any) -> type:
    cls = _find_class(typed(module, str), typed(name, str))
    if not (isinstance(cls, type) and _is_own(cls) and _is_supported(cls)):
        raise LookupError(f"the class {module[:200]}.{name[:200]} is not imported here")
    return cls


def _cache_refusal(what: str) -> UnsupportedValue:
    return UnsupportedValue(
        f"{what} is a key-value cache that cannot be restored. Pass use_cache=False to the model."
    )


def _split(value: Any) -> Children:
    """Return a ModelOutput's items, the attributes, and the kind of each that was converted."""
    is_mapping = isinstance(value, collections.OrderedDict)
    items = dict(collections.OrderedDict.items(value)) if is_mapping else {}
    attributes, kinds = dict(vars(value)), {}
    for name, attribute in vars(value).items():
        if name in items and items[name] is attribute:
            kinds[name], attributes[name] = "item", None
        elif described := _describe(value, name, attribute):
            kinds[name], attributes[name] = described
    return items, attributes, kinds


def _describe(value: Any, name: str, attribute: Any) -> tuple[str, Any] | None:
    if attribute is None:
        return None
    if name == "_encodings":
        return "encodings", [_split_encoding(encoding) for encoding in attribute]
    if name == "_original_object_hash":  # differs between processes, and tells only of changes
        with contextlib.suppress(TypeError):  # it holds something that is not JSON
            return "hash", attribute == hash(value)
        return "hash", False
    if type(value).__name__ not in _CACHES:
        return None
    torch = library("torch")
    if name == "layers":
        if others := {type(layer).__name__ for layer in attribute} - _CACHES:
            raise _cache_refusal(f"a cache with a {min(others)}")
    elif name == "offloading" and attribute:
        raise _cache_refusal("an offloaded cache")
    elif isinstance(attribute, type):
        if attribute.__name__ not in _CACHES:
            raise _cache_refusal(f"a cache with a {attribute.__name__}")
        return "class", (attribute.__module__, attribute.__name__)
    elif isinstance(attribute, torch.device | torch.dtype):
        return type(attribute).__name__, str(attribute).removeprefix("torch.")
    return None


def _rebuild(cls: Any, items: Any, attributes: Any, kinds: Any) -> Any:
    is_mapping = issubclass(cls, collections.OrderedDict)
    value = (collections.OrderedDict if is_mapping else object).__new__(cls)
    for name, item in typed(items, dict).items():
        collections.OrderedDict.__setitem__(value, name, item)
    for name in typed(attributes, dict):
        require(not callable(getattr(cls, typed(name, str), None)), "an attribute hides a method")
    if issubclass(cls, collections.UserDict):
        typed(attributes.get("data"), dict)
    vars(value).update(attributes)
    # The hash comes last, because it covers the other attributes.
    for name, kind in sorted(typed(kinds, dict).items(), key=lambda pair: pair[1] == "hash"):
        stored = attributes[name]
        vars(value)[name] = items[name] if kind == "item" else _restore(value, kind, stored)
    has_encodings = vars(value).get("_encodings") is not None
    require(not has_encodings or kinds.get("_encodings") == "encodings", "invalid encodings")
    return value


def _restore(value: Any, kind: Any, stored: Any) -> Any:
    match kind:
        case "encodings":
            return [_rebuild_encoding(state) for state in typed(stored, list)]
        case "hash":
            return hash(value) if typed(stored, bool) else 0
        case "class":
            return _own_class(*stored)
        case "device":
            return library("torch").device(typed(stored, str))
        case "dtype":
            return typed(vars(library("torch"))[stored], library("torch").dtype)
    raise ValueError("unknown kind of attribute")


def _split_encoding(encoding: Any) -> bytes:
    """Return a tokenizers.Encoding as JSON: its tokens, offsets, word ids and overflow."""
    if qualified_name(type(encoding)) != "tokenizers.Encoding":
        raise UnsupportedValue(f"its encodings include a {qualified_name(type(encoding))}.")
    # The ranges of a pair's two sequences come from a hash map, in any order.
    return _RANGES.sub(
        lambda ranges: b",".join(sorted(re.findall(rb'"\d+":\{.*?\}', ranges[0]))),
        encoding.__getstate__(),
    )


def _rebuild_encoding(state: Any) -> Any:
    _check_encoding(json.loads(typed(state, bytes)))
    encoding = library("tokenizers").Encoding()
    encoding.__setstate__(state)  # parses the JSON again, and checks the types of its values
    return encoding


def _check_encoding(state: Any) -> None:
    """An Encoding's methods panic if its parts disagree."""
    count = len(state["ids"])
    require(all(len(state[name]) == count for name in _PER_TOKEN), "an encoding's lengths differ")
    ranges = state["sequence_ranges"].values()
    require(all(0 <= span["start"] <= span["end"] <= count for span in ranges), "invalid range")
    for overflow in state["overflowing"]:
        _check_encoding(overflow)


CODECS = {
    b"transformers.object": Codec(
        lambda value: (type(value).__module__, type(value).__name__, *_split(value)),
        lambda children: _rebuild(_own_class(*children[:2]), *children[2:]),
        may_borrow=True,
    )
}

"""Python's built-in types that the extension does not read itself."""

import contextvars
from collections import Counter
from functools import partial
from typing import Any

from servecore import _core
from servecore.values.codec import Children, Codec, UnsupportedValue, expect

_MAX_BITS = 1 << 16
_MAX_SET_DEPTH = 8  # sorting encodes the elements, so each level of sets doubles the work
_MAX_COMPARISONS = 64  # on average, to add one element to a set

_set_depth = contextvars.ContextVar("set_depth", default=0)


def name_for(value: object) -> bytes | None:
    return _NAMES.get(type(value))


def bounded_ints(*numbers: int) -> Children:
    """Refuse integers that are too long to divide, which takes quadratic time."""
    if any(type(number) is not int or number.bit_length() > _MAX_BITS for number in numbers):
        raise UnsupportedValue(f"its parts must be ints of at most {_MAX_BITS:,} bits.")
    return numbers


def _split_set(elements: Any) -> Children:
    """Sort the elements, since the order of iteration varies from one process to the next."""
    if set(map(type, elements)) in ({str}, {int}, {bytes}):
        return (sorted(elements),)
    if (depth := _set_depth.get()) >= _MAX_SET_DEPTH:
        raise UnsupportedValue(f"it has a cycle, or sets nested more than {depth} levels deep.")
    token = _set_depth.set(depth + 1)
    try:
        return (sorted(elements, key=_core.encode),)
    except TypeError as error:
        raise UnsupportedValue(str(error).split(": ", 1)[-1]) from None
    finally:
        _set_depth.reset(token)


def _rebuild_set(cls: type, children: Children) -> Any:
    (elements,) = expect(children, list)
    if len(elements) > _MAX_COMPARISONS:
        # Numbers can be chosen to share a hash. The hashes of bytes cannot be predicted.
        counts = Counter([hash(element).to_bytes(8, signed=True) for element in elements])
        if sum(count * count for count in counts.values()) > _MAX_COMPARISONS * len(elements):
            raise ValueError("too many elements of a set have the same hash")
    return cls(elements)


CODECS = {
    b"builtins.set": Codec(_split_set, partial(_rebuild_set, set)),
    b"builtins.frozenset": Codec(_split_set, partial(_rebuild_set, frozenset)),
    b"builtins.complex": Codec(
        lambda number: (number.real, number.imag),
        lambda parts: complex(*expect(parts, float, float)),
    ),
    b"builtins.bytearray": Codec(
        lambda data: (bytes(data),), lambda parts: bytearray(*expect(parts, bytes))
    ),
    b"builtins.range": Codec(
        lambda numbers: bounded_ints(numbers.start, numbers.stop, numbers.step),
        lambda parts: range(*bounded_ints(*parts)),
    ),
}
_NAMES: dict[type, bytes] = {
    cls: f"builtins.{cls.__name__}".encode() for cls in (set, frozenset, complex, bytearray, range)
}

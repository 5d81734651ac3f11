"""The digests of arrays, and of the other values that can be written to without leaving a trace."""

import hashlib
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from servecore import _core
from servecore.cache.fingerprint.walk import Mode, Unreadable, Walk, combine

# A larger value inside an estimator is not hashed again by each check.
_MAX_CHECKED_BYTES = 64 * 1024
_layout = attrgetter("shape", "dtype", "flags.writeable")
_SECRET = hashlib.shake_256(b"servecore").digest(_core.SECRET_BYTES)


def quick_hash(data: Any) -> int:
    """A hash for noticing changes, several times as fast as the digest."""
    return _core.digest(data, _SECRET, _core.digest_paths()[-1])


def is_checked(size: int, mode: Mode) -> bool:
    return size <= _MAX_CHECKED_BYTES if mode is Mode.FITTED else mode is not Mode.COPY


def read_array(walk: Walk, array: NDArray[Any], mode: Mode) -> bytes:
    if is_checked(array.nbytes, mode) and _can_change(array):
        if array.dtype.kind == "T":
            walk.snapshot.probe(np.ndarray.tolist, array)
        else:
            is_small = array.nbytes <= 4096 or array.dtype.hasobject
            walk.snapshot.probe(np.ndarray.tobytes if is_small else _hash_array, array)
    if mode not in (Mode.FITTED, Mode.COPY):
        walk.snapshot.probe(_layout, array)
    return _read_elements(walk, array, mode)


def _can_change(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        if array.flags.writeable:
            return True
        array = array.base
    try:
        return array is not None and not memoryview(array).readonly
    except TypeError:  # the memory belongs to something else, such as a tensor
        return True


def _bytes_of(array: NDArray[Any]) -> Any:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _hash_array(array: NDArray[Any]) -> int:
    return quick_hash(_bytes_of(array.T if array.flags.f_contiguous else array))


def _read_elements(walk: Walk, array: NDArray[Any], mode: Mode) -> bytes:
    dtype, parts = array.dtype, list[bytes | str]()
    if dtype.names is not None:  # by field, since the padding between fields is arbitrary
        for name in dtype.names:
            parts += name, _read_elements(walk, array[name], mode)
    elif dtype.kind in "OT":
        elements = array.ravel().tolist()
        walk.snapshot.kept.append(elements)  # the probe compares their addresses
        parts += [walk.read(each, mode, f".flat[{at}]") for at, each in enumerate(elements)]
    else:
        parts.append(hashlib.sha256(_bytes_of(array) if array.nbytes else b"").digest())
    return combine("array", "" if dtype.names else str(dtype), str(array.shape), *parts)


def read_encoded(walk: Walk, value: object, mode: Mode) -> bytes:
    """Digest a value as the cache would store it."""
    try:
        encoded = _core.encode(value)
    except (TypeError, ValueError) as error:
        raise Unreadable(str(error).partition(": ")[2]) from None
    # A value that has a hash is taken to be immutable.
    if type(value).__hash__ in (None, object.__hash__) and is_checked(len(encoded), mode):
        walk.snapshot.probe(_hash_encoded, value)
        encoded = _core.encode(value)  # again, since the probe must come before the read
    return combine("value", hashlib.sha256(encoded).digest())


def _hash_encoded(value: object) -> int | None:
    try:
        return quick_hash(_core.encode(value))
    except (TypeError, ValueError):
        return None

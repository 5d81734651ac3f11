"""Inspects a DLPack capsule's strides without consuming the capsule."""

import ctypes
from typing import Any

_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
# Some producers convert a negative byte stride to elements by unsigned division. The result is a
# huge positive stride, so one of this size or more counts as negative.
_STRIDE_LIMIT = 1 << 56

_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("dtype", ctypes.c_uint32),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
    )


def has_negative_strides(source: Any) -> bool:
    """Whether a capsule, or an object with `__dlpack__`, has a stride that would abort PyTorch."""
    capsule = source.__dlpack__() if hasattr(source, "__dlpack__") else source
    if (name := _name_of(capsule)) not in _TENSOR_OFFSETS:
        return False  # The capsule was already consumed, which the consumer will report.
    tensor = _Tensor.from_address(_pointer_of(capsule, name) + _TENSOR_OFFSETS[name])
    return bool(tensor.strides) and any(
        tensor.shape[axis] > 1 and not 0 <= tensor.strides[axis] < _STRIDE_LIMIT
        for axis in range(tensor.rank)
    )

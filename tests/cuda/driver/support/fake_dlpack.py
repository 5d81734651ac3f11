"""DLPack's two ways to export a CUDA array: a capsule, and the C exchange API."""

import ctypes
from ctypes import (
    POINTER,
    PYFUNCTYPE,
    c_char_p,
    c_int,
    c_int32,
    c_int64,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    py_object,
)

import fake_driver

CUDA = 2
TYPE_CODES = {"i": 0, "u": 1, "f": 2, "V": 4, "c": 5, "b": 6}  # the only "V" is bfloat16

new_capsule = PYFUNCTYPE(py_object, c_void_p, c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)
set_context = PYFUNCTYPE(c_int, py_object, py_object)(("PyCapsule_SetContext", ctypes.pythonapi))
add_reference = PYFUNCTYPE(None, py_object)(("Py_IncRef", ctypes.pythonapi))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("rank", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class ManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", Tensor), ("context", c_void_p), ("deleter", c_void_p))


View = PYFUNCTYPE(c_int, py_object, POINTER(Tensor))
CurrentStream = PYFUNCTYPE(c_int, c_int32, c_int32, POINTER(c_void_p))


class ExchangeApi(ctypes.Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("older", c_void_p),
        ("allocate", c_void_p),
        ("export_owned", c_void_p),
        ("import_owned", c_void_p),
        ("view", View),
        ("current_stream", CurrentStream),
    )


def describe(start, offset, device, dtype, shape, strides):
    """`offset` and `strides` are in elements."""
    extents = c_int64 * len(shape)
    element = TYPE_CODES[dtype.kind], dtype.itemsize * 8, 1
    layout = extents(*shape), extents(*strides), offset * dtype.itemsize
    return Tensor(start, CUDA, device, len(shape), *element, *layout)


def owning_capsule(record, name, *kept):
    capsule = new_capsule(ctypes.addressof(record), name, fake_driver.address_of("destroy_capsule"))
    context = record, name, kept
    add_reference(context)
    set_context(capsule, context)
    return capsule


def tensor_capsule(tensor, owner):
    return owning_capsule(ManagedTensor(tensor), b"dltensor", owner)


def exchange_api_capsule(tensor_of, stream_of):
    """Offer the tensor of an array, and the current stream of a device."""

    def view(array, out):
        out[0] = tensor_of(array)
        return 0

    def current_stream(device_type, device, out):
        out[0] = stream_of(device)
        return 0 if device_type == CUDA else -1

    api = ExchangeApi(1, 2, view=View(view), current_stream=CurrentStream(current_stream))
    return owning_capsule(api, b"dlpack_exchange_api")

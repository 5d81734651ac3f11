// Creates NumPy arrays. These functions are inline, because they are most of a small hit's work.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "bind/python/c_api.h"

namespace servecore::bind {

using Extents = std::span<const std::int64_t>;

// Whether a dtype is encoded as its NumPy type number. Those numbers are part of NumPy's ABI, so
// they are stable.
inline bool has_code(int type_number) {
  return type_number <= NPY_CLONGDOUBLE || type_number == NPY_HALF;
}

inline bool has_code(PyArray_Descr* dtype) {
  return has_code(dtype->type_num) && PyArray_ISNBO(dtype->byteorder) &&
         PyDataType_METADATA(dtype) == nullptr && !PyDataType_HASFIELDS(dtype);
}

// Filled on import, and never released.
inline std::array<PyArray_Descr*, NPY_HALF + 1> coded_dtypes{};

inline void load_coded_dtypes() {
  for (int code = 0; code <= NPY_HALF; ++code) {
    if (has_code(code)) coded_dtypes[code] = PyArray_DescrFromType(code);
  }
}

// Requires: has_code(code).
inline PyArray_Descr* coded_dtype(std::uint8_t code) { return coded_dtypes[code]; }

inline std::byte* data_of(py::handle array) {
  return static_cast<std::byte*>(PyArray_DATA(reinterpret_cast<PyArrayObject*>(array.ptr())));
}

// Allocates an uninitialised array, or with `data`, makes a read-only view of that memory.
[[gnu::always_inline]] inline py::object new_array(PyArray_Descr* dtype, Extents shape,
                                                   const std::byte* data) {
  Py_INCREF(dtype);
  return own(PyArray_NewFromDescr(&PyArray_Type, dtype, static_cast<int>(shape.size()),
                                  shape.data(), nullptr, const_cast<std::byte*>(data), 0, nullptr));
}

// A read-only array over memory that `owner` keeps alive. The owner exports no buffer, so NumPy
// will refuse to make the array writeable.
[[gnu::always_inline]] inline py::object borrow_array(PyArray_Descr* dtype, Extents shape,
                                                      const std::byte* data, py::handle owner) {
  py::object array = new_array(dtype, shape, data);
  // This is all that PyArray_SetBaseObject would do, given a new array and a non-array owner.
  reinterpret_cast<PyArrayObject_fields*>(array.ptr())->base = owner.inc_ref().ptr();
  return array;
}

}  // namespace servecore::bind

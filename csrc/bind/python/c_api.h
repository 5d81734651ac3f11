// Includes the CPython, NumPy and pybind11 headers, and adds helpers for code that uses the C APIs
// directly.
#pragma once

#include <pybind11/pybind11.h>

#define NPY_NO_DEPRECATED_API NPY_1_25_API_VERSION
#define NPY_TARGET_VERSION NPY_1_25_API_VERSION
#define PY_ARRAY_UNIQUE_SYMBOL servecore_numpy_api
#ifndef SERVECORE_DEFINE_NUMPY_API
#define NO_IMPORT_ARRAY
#endif
#include <numpy/arrayobject.h>

#include <string>
#include <string_view>

#include "core/memory/region.h"
#include "core/shared/store_lock.h"
#include "cuda/driver.h"

namespace py = pybind11;

namespace servecore::bind {

[[noreturn, gnu::cold, gnu::noinline]] inline void raise_current() {
  throw py::error_already_set();
}

// Takes ownership of a new reference from the C API. Throws the current Python exception if it is
// null.
[[gnu::always_inline]] inline py::object own(PyObject* object) {
  if (object == nullptr) raise_current();
  return py::reinterpret_steal<py::object>(object);
}

// Takes a reference of its own to a borrowed object.
inline py::object keep(PyObject* object) { return py::reinterpret_borrow<py::object>(object); }

// Throws the current Python exception if a C API call returned a negative status.
inline void check(int status) {
  if (status < 0) raise_current();
}

inline Bytes as_bytes(std::string_view text) { return std::as_bytes(std::span(text)); }

inline std::string_view as_text(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

// Requires: a bytes object.
inline Bytes contents(py::handle bytes) {
  return {reinterpret_cast<const std::byte*>(PyBytes_AS_STRING(bytes.ptr())),
          static_cast<std::size_t>(PyBytes_GET_SIZE(bytes.ptr()))};
}

// The contiguous bytes of any object that has a buffer.
class HeldBuffer {
 public:
  explicit HeldBuffer(py::handle object) {
    check(PyObject_GetBuffer(object.ptr(), &view_, PyBUF_SIMPLE));
  }
  ~HeldBuffer() { PyBuffer_Release(&view_); }
  HeldBuffer(const HeldBuffer&) = delete;
  HeldBuffer& operator=(const HeldBuffer&) = delete;

  [[nodiscard]] Bytes bytes() const {
    return {static_cast<const std::byte*>(view_.buf), static_cast<std::size_t>(view_.len)};
  }

 private:
  Py_buffer view_;
};

// Requires: PyUnicode_IS_COMPACT_ASCII(text).
inline Bytes ascii_of(PyObject* text) {
  return {reinterpret_cast<const std::byte*>(reinterpret_cast<PyASCIIObject*>(text) + 1),
          static_cast<std::size_t>(PyUnicode_GET_LENGTH(text))};
}

// A str's UTF-8, with any lone surrogates replaced.
inline std::string printable(py::handle text) {
  return std::string(
      as_text(contents(own(PyUnicode_AsEncodedString(text.ptr(), "utf-8", "replace")))));
}

inline std::string type_name(py::handle object) { return Py_TYPE(object.ptr())->tp_name; }

inline PyObject* cuda_error_type = nullptr;

// Runs the body of a function that CPython calls directly, and turns a C++ exception into a Python
// one.
template <class Body>
PyObject* translate_errors(Body&& body) {
  try {
    return body().release().ptr();
  } catch (py::error_already_set& error) {
    error.restore();
  } catch (const py::builtin_exception& error) {
    error.set_error();
  } catch (const LockTimeout& error) {
    PyErr_SetString(PyExc_TimeoutError, error.what());
  } catch (const cuda::Error& error) {
    PyErr_SetString(cuda_error_type, error.what());
  } catch (const std::bad_alloc&) {
    PyErr_NoMemory();
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  }
  return nullptr;
}

template <class Function>
PyCFunction as_method(Function* function) {
  return reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(function));
}

template <class Target>
PyType_Slot slot(int id, Target* target) {
  return {id, const_cast<void*>(reinterpret_cast<const void*>(target))};
}

// Adds a type to the module. The result lives as long as the process.
inline PyTypeObject* add_type(py::module_& module, PyType_Spec spec) {
  py::object type = own(PyType_FromSpec(&spec));
#ifdef Py_GIL_DISABLED
  // This makes it immortal, or else every thread would write to its count to free an instance.
  Py_SET_REFCNT(type.ptr(), Py_ssize_t{UINT32_MAX} + 1);
#endif
  module.attr(type.attr("__name__")) = type;
  return reinterpret_cast<PyTypeObject*>(type.release().ptr());
}

// The last step of every tp_dealloc.
inline void free_instance(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

}  // namespace servecore::bind

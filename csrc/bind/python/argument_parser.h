// Parses the arguments of a METH_FASTCALL | METH_KEYWORDS method without building a tuple or dict.
#pragma once

#include <algorithm>
#include <array>
#include <string>

#include "bind/python/c_api.h"

namespace servecore::bind {

template <std::size_t kCount>
class ArgumentParser {
 public:
  ArgumentParser() = default;

  // The first `required` parameters must be given, and the first `positional` may be by position.
  ArgumentParser(const char* method, const std::array<const char*, kCount>& names,
                 std::size_t required, std::size_t positional)
      : method_(method), required_(required), positional_(positional) {
    std::ranges::transform(names, names_.begin(), PyUnicode_InternFromString);
  }

  // Borrowed references, null where an argument was left out.
  std::array<PyObject*, kCount> parse(PyObject* const* args, Py_ssize_t count,
                                      PyObject* keywords) const {
    std::array<PyObject*, kCount> values;
    if (static_cast<std::size_t>(count) > positional_) [[unlikely]] {
      fail("takes this argument by keyword only, and none after it by position:",
           names_[std::min(positional_, kCount - 1)]);
    }
    for (Py_ssize_t i = 0; i < Py_ssize_t{kCount}; ++i) values[i] = i < count ? args[i] : nullptr;
    for (Py_ssize_t i = 0; keywords != nullptr && i < PyTuple_GET_SIZE(keywords); ++i) {
      PyObject* name = PyTuple_GET_ITEM(keywords, i);
      PyObject*& value = values[index_of(name)];
      if (value != nullptr) [[unlikely]]
        fail("got multiple values for argument", name);
      value = args[count + i];
    }
    for (std::size_t i = 0; i < required_; ++i) {
      if (values[i] == nullptr) [[unlikely]]
        fail("is missing the required argument", names_[i]);
    }
    return values;
  }

 private:
  std::size_t index_of(PyObject* name) const {
    for (std::size_t i = kCount; i-- > 0;) {
      if (names_[i] == name) return i;
    }
    return index_by_text(name);
  }

  // Names in source code are interned, but those in a **dict need not be.
  [[gnu::cold, gnu::noinline]] std::size_t index_by_text(PyObject* name) const {
    for (std::size_t i = 0; i < kCount; ++i) {
      if (PyUnicode_Compare(names_[i], name) == 0) return i;
    }
    fail("got an unexpected keyword argument", name);
  }

  [[noreturn, gnu::noinline]] void fail(const char* problem, PyObject* name) const {
    PyErr_Format(PyExc_TypeError, "%s() %s %R", method_, problem, name);
    throw py::error_already_set();
  }

  const char* method_ = nullptr;
  std::size_t required_ = 0;
  std::size_t positional_ = 0;
  std::array<PyObject*, kCount> names_{};
};

}  // namespace servecore::bind

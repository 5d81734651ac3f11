// The Python half of the codec, which handles what is too rare to be worth C++. `servecore.values`
// installs it on import, and documents each function.
#pragma once

#include <string>
#include <vector>

#include "bind/python/c_api.h"

namespace servecore::bind {

struct Hooks {
  py::handle split_node;
  py::handle resolve_node;
  py::handle name_dtype;
  py::handle parse_dtype;
  py::handle find_torch;
  py::handle describe_device_tensor;
  py::handle export_device_tensor;
  py::handle parse_device_type;
};

inline Hooks hooks;

// Thrown for a value that cannot be encoded. Each enclosing container adds a step to `path` as the
// exception unwinds.
struct EncodeError {
  struct Step {
    const void* container;
    std::string text;
  };

  explicit EncodeError(std::string why, PyObject* type = PyExc_TypeError)
      : reason(std::move(why)), error_type(type) {}

  std::string reason;
  PyObject* error_type;
  std::vector<Step> path;  // innermost first
};

// A hook rejects a value by returning the reason as a str. This turns that into an EncodeError.
inline py::object checked_hook_result(py::object result) {
  if (PyUnicode_Check(result.ptr())) throw EncodeError(result.cast<std::string>());
  return result;
}

}  // namespace servecore::bind

// Something with one element for each row of a batch: a list, a tuple, or a tensor's first axis.
#pragma once

#include <string>
#include <vector>

#include "bind/codec/tensor.h"
#include "bind/python/c_api.h"

namespace servecore::bind {

struct Column {
  std::string name;  // for errors
  py::object items;  // a tuple, or null if the column is a tensor
  Tensor tensor;
  std::size_t rows = 0;
  std::vector<Digest> digests;       // of a device tensor's rows, once they are hashed
  std::vector<std::byte> host_copy;  // of one that is not hashed there

  [[nodiscard]] PyObject* item(std::size_t row) const {
    return PyTuple_GET_ITEM(items.ptr(), static_cast<Py_ssize_t>(row));
  }
  [[nodiscard]] std::string name_of(std::size_t row) const {
    return name + "[" + std::to_string(row) + "]";
  }
};

// From a list of (name, column) pairs.
std::vector<Column> columns_from(const py::list& named);

}  // namespace servecore::bind

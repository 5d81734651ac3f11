// An argument or output with one element for each row of a batch: a list, a tuple, or a tensor
// along its first axis.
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
  std::vector<Digest> digests;       // one for each row of a tensor hashed on its device
  std::vector<std::byte> host_copy;  // the data of a device tensor hashed on the host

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

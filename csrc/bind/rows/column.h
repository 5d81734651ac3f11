// An argument or output with one element for each row of a batch: a list, a tuple, a tensor along
// its first axis, or, for an argument, a TableView.
#pragma once

#include <string>
#include <vector>

#include "bind/codec/tensor.h"
#include "bind/python/c_api.h"
#include "bind/rows/table_view.h"

namespace servecore::bind {

struct Column {
  std::string name;            // for errors
  py::object items;            // a tuple, or null if the column is a tensor or a table
  TableView* table = nullptr;  // kept alive by `tensor.owner`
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

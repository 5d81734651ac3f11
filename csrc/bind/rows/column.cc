#include "bind/rows/column.h"

#include "bind/codec/encoder.h"

namespace servecore::bind {

std::vector<Column> columns_from(const py::list& named) {
  std::vector<Column> columns(named.size());
  for (std::size_t index = 0; index < columns.size(); ++index) {
    Column& column = columns[index];
    py::object source;
    std::tie(column.name, source) = named[index].cast<std::pair<std::string, py::object>>();
    if (PyList_CheckExact(source.ptr()) || PyTuple_CheckExact(source.ptr())) {
      column.items = own(PySequence_Tuple(source.ptr()));  // a copy, since a list could change
      column.rows = py::len(column.items);
      continue;
    }
    if (!PyArray_CheckExact(source.ptr()) && py::isinstance<TableView>(source)) {
      column.table = source.cast<TableView*>();
      column.rows = column.table->rows();
      column.tensor.owner = std::move(source);
      continue;
    }
    try {
      if (!view_tensor(source.ptr(), column.tensor) || column.tensor.rank == 0) {
        throw EncodeError("it has no first axis to split into rows.", PyExc_ValueError);
      }
    } catch (const EncodeError& error) {
      raise_encode_error(error, column.name);
    }
    column.rows = static_cast<std::size_t>(column.tensor.extents[0]);
  }
  return columns;
}

}  // namespace servecore::bind

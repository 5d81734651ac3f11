// The columns of a frame, an Arrow table or a CSR matrix, viewed in place so that each row can be
// written into a key with no Python object for its cells.
#pragma once

#include <deque>
#include <string>
#include <vector>

#include "bind/python/c_api.h"
#include "bind/rows/field.h"

namespace servecore::bind {

class TableView {
 public:
  // Each source is a one-dimensional array of plain data, a tuple of offsets and the values that
  // they delimit, or an object with `__arrow_c_stream__`. Throws ValueError unless each has `rows`
  // rows.
  TableView(const py::list& sources, std::int64_t rows);
  TableView(const TableView&) = delete;
  TableView& operator=(const TableView&) = delete;

  [[nodiscard]] std::size_t rows() const { return static_cast<std::size_t>(rows_); }

  // The types and dictionaries of the Arrow sources. A row's bytes mean nothing without these and
  // the dtypes of the other sources, so the caller must put both in the key.
  [[nodiscard]] py::bytes schema() const { return {as_text(schema_.bytes())}; }

  // The result is valid until the next call. It is fastest if rows are asked for in order.
  Bytes row(std::size_t row);

  // The schema and then every row.
  py::bytes contents();

 private:
  struct Source {
    std::vector<Field> chunks;
    std::size_t chunk = 0;       // the chunk that was read last
    std::int64_t first_row = 0;  // of that chunk
  };

  std::vector<Field> read_stream(py::handle exporter);
  void write_row(std::int64_t row);

  py::tuple owners_;
  std::int64_t rows_;
  std::deque<arrow::Owned<arrow::Array>> arrays_;
  std::vector<Source> sources_;
  Writer schema_;
  Writer written_;
};

}  // namespace servecore::bind

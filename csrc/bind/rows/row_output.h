// Splits a batch's output into rows that can be stored alone, and gathers rows into an output.
//
//   head     = version length skeleton value*     one value for each list column
//   skeleton = length layout count (kList | tensor without its data)*
//   body     = the row of each tensor column, then the values' buffers
//
// The layout says how the columns make up the output, and only Python reads it. Rows fit together
// exactly if their skeletons are equal, so gathering tensors is a comparison and a copy.
#pragma once

#include <string>
#include <vector>

#include "bind/codec/decoder.h"
#include "bind/rows/column.h"

namespace servecore::bind {

// An output that was just computed.
class Rows {
 public:
  // Throws ValueError unless every column has `rows` rows.
  Rows(const py::bytes& layout, const py::list& named_columns, std::size_t rows);

  // Requires: an encoder with nothing in it.
  void encode(std::size_t row, ResponseEncoder& encoder) const;

  [[nodiscard]] py::bytes flat(std::size_t row) const;

 private:
  std::vector<Column> columns_;
  std::size_t rows_;
  std::string skeleton_;
};

class RowOutput {
 public:
  // `read_layout(layout)` returns the function that builds the output from a list of columns.
  RowOutput(std::size_t rows, py::object read_layout)
      : rows_(rows), read_layout_(std::move(read_layout)) {}

  // The first row decides the output's form. Throws ValueError for a row of another form.
  void place(std::size_t row, const Encoded& encoded);

  [[nodiscard]] bool has_list() const;

  // Requires: every row was placed.
  [[nodiscard]] py::object build() const;

 private:
  struct Target {
    py::object object;
    std::byte* data;  // unused for a list
    std::size_t row_size;
    bool is_list;
    cuda::Stream stream{};  // has a device if that is where `data` is
  };

  void decode(std::size_t row, const Encoded& encoded);
  void start(Bytes skeleton, std::size_t data_size);
  [[noreturn]] void raise_misfit(Bytes skeleton, std::size_t data_size) const;
  [[nodiscard]] std::string describe() const;

  std::size_t rows_;
  py::object read_layout_;
  py::object builder_;  // null until a row is placed
  std::string skeleton_;
  std::string plain_head_;  // every row's head, if the output is one tensor
  std::vector<Target> targets_;
};

}  // namespace servecore::bind

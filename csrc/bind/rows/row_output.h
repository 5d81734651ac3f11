// Splits a batch's output into rows that can be stored separately, and gathers stored rows into an
// output. A row is encoded as:
//
//   head     = version length skeleton value*     one value for each list column
//   skeleton = length layout count (kList | tensor without its data)*
//   body     = the row of each tensor column, then the values' buffers
//
// The layout says how the columns are nested in the output, and only Python reads it. Two rows can
// go in the same output exactly if their skeletons are equal. Gathering a tensor's row therefore
// takes one comparison and one copy.
#pragma once

#include <string>
#include <thread>
#include <vector>

#include "bind/codec/decoder.h"
#include "bind/rows/column.h"

namespace servecore::bind {

// The output that the function computed for the missing rows, split into columns.
class ComputedRows {
 public:
  // Throws ValueError unless every column has `rows` rows.
  ComputedRows(const py::bytes& layout, const py::list& named_columns, std::size_t rows);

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

  // Decodes one row into the output. The first row decides the structure, dtypes and shapes. Throws
  // ValueError for a later row that differs in those.
  void set_row(std::size_t row, const Encoded& encoded);

  // Makes set_row() copy on the streams that are now current. Those of an earlier call may be
  // another thread's, or destroyed. Requires: the earlier copies have finished.
  void use_current_streams();

  // A library reuses a freed tensor's memory in the order of the stream that allocated it. So this
  // copies the output if any of it was allocated on a stream that is not current. Requires: every
  // row was set, and the copies have finished.
  void move_to_current_streams();

  // Requires: every row was set.
  [[nodiscard]] py::object build() const;

 private:
  struct Target {
    py::object object;
    std::byte* data;  // unused for a list
    std::size_t row_size;
    bool is_list;
    cuda::Stream stream{};  // its `device` is null if `data` is in host memory
  };

  // One of the tensors that a thread allocated on a stream.
  struct Allocation {
    NewDeviceTensor tensor;
    std::thread::id thread;
  };

  void note_allocation(const NewDeviceTensor& tensor);
  void decode(std::size_t row, const Encoded& encoded);
  void start(Bytes skeleton, std::size_t data_size);
  [[noreturn]] void raise_mismatch(Bytes skeleton, std::size_t data_size) const;
  [[nodiscard]] std::string describe() const;

  std::size_t rows_;
  py::object read_layout_;
  py::object builder_;  // null until the first row is set
  std::string skeleton_;
  std::string plain_head_;  // every row's head, if the output is one tensor
  std::vector<Target> targets_;
  std::vector<Allocation> allocations_;
};

}  // namespace servecore::bind

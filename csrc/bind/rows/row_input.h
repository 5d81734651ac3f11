// Encodes the arguments that are split into rows, one row at a time, as part of each row's key.
//
// With a mask, padding should not affect the key. So a tensor whose second axis is as long as the
// mask's is cut after the last nonzero element of the mask's row. But such a tensor may not really
// be padded: it could be a second sequence, or features that have the same width by chance. The
// tail that is cut off is therefore treated in one of three ways:
//  - If it is all zeros, it is left out of the key.
//  - If it repeats one element, only that element goes in the key.
//  - Otherwise, all of it goes in the key.
#pragma once

#include <optional>
#include <vector>

#include "bind/codec/encoder.h"
#include "bind/rows/column.h"

namespace servecore::bind {

class RowInput {
 public:
  // `mask` is an index into `columns`. Throws ValueError if their lengths differ.
  RowInput(std::vector<Column> columns, std::optional<std::size_t> mask);

  [[nodiscard]] std::size_t rows() const { return columns_.front().rows; }

  // The mask's second extent, if there is a mask.
  [[nodiscard]] std::optional<std::int64_t> padded_length() const;

  // Hashes each device column with one launch, or copies it to the host if its bytes are needed.
  void read_device_columns(const RequestEncoder& encoder);

  // Appends one row of every column. Requires: read_device_columns() was called.
  void encode(RequestEncoder& encoder, std::size_t row);

 private:
  [[nodiscard]] bool is_padded(const Tensor& tensor) const;
  Bytes bytes_of(const Tensor& tensor, std::size_t row);
  std::size_t unpadded_length(std::size_t row);
  void encode_unpadded(RequestEncoder& encoder, const Tensor& tensor, std::size_t row,
                       std::size_t length);

  std::vector<Column> columns_;
  const Tensor* mask_ = nullptr;
  std::vector<std::byte> scratch_;
};

}  // namespace servecore::bind

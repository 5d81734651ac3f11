// The arguments of a batch that are split into rows, and each row's part of its key.
//
// With a mask, a tensor whose second axis is as long as the mask's is cut where the mask's row
// ends. Nothing says that such a tensor is really padded there: it may be a second sequence, or
// features of the same width by chance. So what is cut off is left out only if it is zeros, is
// reduced to one element if it repeats that element, and otherwise stays in the key.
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

  // Requires: read_device_columns().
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

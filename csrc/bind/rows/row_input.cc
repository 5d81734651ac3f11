#include "bind/rows/row_input.h"

#include <algorithm>

#include "bind/python/gil.h"

namespace servecore::bind {
namespace {

enum class Tail : std::uint8_t { kZeros, kRepeated, kOther };

// Whether `bytes` consists of its first `period` bytes, repeated.
bool repeats(Bytes bytes, std::size_t period) {
  return as_text(bytes.subspan(period)) == as_text(bytes.first(bytes.size() - period));
}

}  // namespace

RowInput::RowInput(std::vector<Column> columns, std::optional<std::size_t> mask)
    : columns_(std::move(columns)) {
  const Column& first = columns_.at(0);
  for (const Column& column : columns_) {
    if (column.rows == first.rows) continue;
    throw py::value_error("arguments that are split into rows must have equal lengths, but " +
                          first.name + " has " + std::to_string(first.rows) + " rows and " +
                          column.name + " has " + std::to_string(column.rows));
  }
  if (!mask) return;
  const Column& column = columns_.at(*mask);
  if (column.items || column.tensor.rank != 2) {
    throw py::value_error("the mask " + column.name +
                          " must be an array or tensor of shape (rows, padded length)");
  }
  mask_ = &column.tensor;
}

std::optional<std::int64_t> RowInput::padded_length() const {
  return mask_ == nullptr ? std::nullopt : std::optional(mask_->extents[1]);
}

bool RowInput::is_padded(const Tensor& tensor) const {
  return tensor.rank >= 2 && tensor.extents[1] == padded_length() && tensor.extents[1] > 0;
}

void RowInput::read_device_columns(const RequestEncoder& encoder) {
  for (Column& column : columns_) {
    Tensor& tensor = column.tensor;
    if (tensor.stream.device == nullptr) continue;
    const auto row_size = static_cast<std::size_t>(tensor.strides[0]);
    if (encoder.keeps(row_size) || is_padded(tensor)) {
      column.host_copy.resize(column.rows * row_size);
      encoder.copy_to_host(tensor.stream, {tensor.data, column.host_copy.size()},
                           column.host_copy.data());
      tensor.data = column.host_copy.data();
    } else {
      column.digests = encoder.digest_rows(tensor.stream, tensor.data, row_size, column.rows);
    }
  }
}

// Returns a row's bytes, made contiguous if necessary. They are valid until the next call.
Bytes RowInput::bytes_of(const Tensor& tensor, std::size_t row) {
  const StridedView source = tensor.row(row);
  if (const auto contiguous = source.contiguous()) return *contiguous;
  scratch_.resize(source.size());
  copy(source, scratch_.data());
  return scratch_;
}

std::size_t RowInput::unpadded_length(std::size_t row) {
  const std::size_t last = as_text(bytes_of(*mask_, row)).find_last_not_of('\0');
  return last == std::string_view::npos ? 0 : (last / mask_->type.size) + 1;
}

void RowInput::encode(RequestEncoder& encoder, std::size_t row) {
  const std::size_t length = mask_ == nullptr ? 0 : unpadded_length(row);
  for (const Column& column : columns_) {
    const Tensor& tensor = column.tensor;
    if (column.items) {
      encoder.tree(column.item(row), [&] { return column.name_of(row); });
    } else if (column.table != nullptr) {
      const Bytes cells = column.table->row(row);
      encoder.head().put_counted(Kind::kBytes, cells.size());
      encoder.buffer(StridedView(cells), tensor.owner);
    } else if (!column.digests.empty()) {
      write_tensor_head(encoder.head(), tensor.type, tensor.shape().subspan(1));
      encoder.digest(column.digests[row]);
    } else if (is_padded(tensor)) {
      encode_unpadded(encoder, tensor, row, length);
    } else {
      encoder.tensor(tensor.type, tensor.shape().subspan(1), tensor.row(row), tensor.owner);
    }
  }
}

void RowInput::encode_unpadded(RequestEncoder& encoder, const Tensor& tensor, std::size_t row,
                               std::size_t length) {
  const Bytes bytes = bytes_of(tensor, row);
  const std::size_t step = bytes.size() / static_cast<std::size_t>(tensor.extents[1]);
  std::array<std::int64_t, kMaxRank> shape;
  std::ranges::copy(tensor.shape().subspan(1), shape.begin());
  shape[0] = static_cast<std::int64_t>(length);
  encoder.head().put_plain(Kind::kUnpadded);
  encoder.tensor(tensor.type, {shape.data(), tensor.rank - 1},
                 StridedView(bytes.first(length * step)), tensor.owner);

  Bytes tail = bytes.subspan(length * step);
  if (tail.empty() || (tail[0] == std::byte{} && repeats(tail, 1))) {
    return encoder.head().put_plain(Tail::kZeros);
  }
  const bool repeated = repeats(tail, step);
  if (repeated) tail = tail.first(step);
  encoder.head().put_plain(repeated ? Tail::kRepeated : Tail::kOther);
  encoder.head().put_count(tail.size());
  encoder.buffer(StridedView(tail), tensor.owner);
}

}  // namespace servecore::bind

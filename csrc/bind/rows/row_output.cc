#include "bind/rows/row_output.h"

#include <algorithm>
#include <optional>

#include "bind/codec/device_tensor.h"
#include "bind/codec/encoder.h"
#include "bind/python/gil.h"

namespace servecore::bind {

ComputedRows::ComputedRows(const py::bytes& layout, const py::list& named_columns, std::size_t rows)
    : columns_(columns_from(named_columns)), rows_(rows) {
  Writer skeleton;
  skeleton.put_framed(contents(layout));
  skeleton.put_count(columns_.size());
  for (const Column& column : columns_) {
    if (column.table != nullptr) throw py::type_error("a TableView cannot be stored");
    if (column.rows != rows) {
      throw py::value_error(
          "the function was given " + std::to_string(rows) + " rows, but " + column.name + " has " +
          std::to_string(column.rows) +
          (column.items ? ". A list has an item for each row; return several outputs as a tuple "
                          "or a dict."
                        : " along its first axis."));
    }
    if (column.items) {
      skeleton.put_plain(Kind::kList);
    } else {
      write_tensor_head(skeleton, column.tensor.type, column.tensor.shape().subspan(1));
    }
  }
  skeleton_ = as_text(skeleton.bytes());
}

void ComputedRows::encode(std::size_t row, ResponseEncoder& encoder) const {
  if (row >= rows_) throw py::index_error("there is no such row");
  encoder.head().put_framed(as_bytes(skeleton_));
  for (const Column& column : columns_) {
    if (column.items) continue;
    const Tensor& tensor = column.tensor;
    if (tensor.stream.device == nullptr) {
      encoder.buffer(tensor.row(row), tensor.owner);
    } else {
      const auto size = static_cast<std::size_t>(tensor.strides[0]);
      encoder.device_buffer(tensor.stream, {tensor.data + (row * size), size}, tensor.owner);
    }
  }
  for (const Column& column : columns_) {
    if (column.items) encoder.tree(column.item(row), [&] { return column.name_of(row); });
  }
}

py::bytes ComputedRows::flat(std::size_t row) const {
  ResponseEncoder encoder;
  encode(row, encoder);
  return encoder.flat();
}

void RowOutput::start(Bytes skeleton, std::size_t data_size) {
  Reader reader(skeleton);
  py::object builder = read_layout_(py::bytes(as_text(reader.take_framed())));
  std::vector<Target> targets;
  for (std::uint64_t left = reader.take_count(); left > 0; --left) {
    const auto kind = reader.take_plain<Kind>();
    if (kind == Kind::kList) {
      targets.push_back({own(PySequence_Repeat(py::list(py::make_tuple(py::none())).ptr(),
                                               static_cast<Py_ssize_t>(rows_))),
                         nullptr, 0, true});
      continue;
    }
    if (kind != Kind::kArray && kind != Kind::kTorch && kind != Kind::kDevice)
      malformed("unknown kind of column");
    Tensor row;
    const std::size_t row_size = read_tensor_head(reader, kind, row);
    if (row_size > data_size || row.rank == kMaxRank) malformed("a row is too large");
    data_size -= row_size;
    std::array<std::int64_t, kMaxRank> shape{static_cast<std::int64_t>(rows_)};
    std::ranges::copy(row.shape(), shape.begin() + 1);
    if (kind == Kind::kDevice) {
      NewDeviceTensor made = new_device_tensor(row.type, {shape.data(), row.rank + 1});
      note_allocation(made);
      targets.push_back({std::move(made.object), made.data, row_size, false, made.stream});
      continue;
    }
    NewTensor made = new_tensor(row.type, {shape.data(), row.rank + 1});
    targets.push_back({std::move(made.object), made.data, row_size, false});
  }
  skeleton_ = as_text(skeleton);
  targets_ = std::move(targets);
  builder_ = std::move(builder);
}

void RowOutput::set_row(std::size_t row, const Encoded& encoded) {
  // A fast path for the commonest output, a single tensor. Every row then has the same head, and
  // its body is just the row's data.
  if (same_bytes(encoded.head, as_bytes(plain_head_)) && !plain_head_.empty() &&
      encoded.body.size() == targets_[0].row_size) {
    return copy(StridedView(encoded.body), targets_[0].data + (row * encoded.body.size()));
  }
  decode(row, encoded);
  if (targets_.size() == 1 && !targets_[0].is_list && !encoded.has_device_part())
    plain_head_ = as_text(encoded.head);
}

[[gnu::noinline]] void RowOutput::decode(std::size_t row, const Encoded& encoded) {
  Decoder decoder(encoded);
  std::size_t noted = encoded.device == nullptr ? 0 : encoded.device->made.size();
  const Bytes skeleton = decoder.head().take_framed();
  if (!builder_) [[unlikely]] {
    start(skeleton, encoded.body.size() + decoder.device_size());
  } else if (as_text(skeleton) != skeleton_) [[unlikely]] {
    raise_mismatch(skeleton, encoded.body.size() + decoder.device_size());
  }
  for (const Target& target : targets_) {
    if (target.is_list) continue;
    std::byte* to = target.data + (row * target.row_size);
    if (target.stream.device == nullptr) {
      copy(StridedView(decoder.buffer(target.row_size)), to);
    } else {
      decoder.copy_device_buffer(target.row_size, target.stream, to);
    }
  }
  for (const Target& target : targets_) {
    if (!target.is_list) continue;
    check(PyList_SetItem(target.object.ptr(), static_cast<Py_ssize_t>(row),
                         decoder.value().release().ptr()));
  }
  for (; encoded.device != nullptr && noted < encoded.device->made.size(); ++noted) {
    note_allocation(encoded.device->made[noted]);
  }
  decoder.expect_end();
}

void RowOutput::note_allocation(const NewDeviceTensor& tensor) {
  const std::thread::id thread = std::this_thread::get_id();
  const auto is_alike = [&](const Allocation& known) {
    return known.tensor.stream == tensor.stream && known.thread == thread &&
           Py_TYPE(known.tensor.object.ptr()) == Py_TYPE(tensor.object.ptr());
  };
  if (std::ranges::none_of(allocations_, is_alike)) allocations_.push_back({tensor, thread});
}

void RowOutput::use_current_streams() {
  for (Target& target : targets_) {
    if (target.stream.device == nullptr) continue;
    target.stream = current_stream_of({target.object, target.data, target.stream});
  }
}

void RowOutput::move_to_current_streams() {
  const auto is_current = [](const Allocation& allocation) {
    const cuda::Stream& stream = allocation.tensor.stream;
    return current_stream_of(allocation.tensor) == stream &&
           (!stream.is_per_thread() || allocation.thread == std::this_thread::get_id());
  };
  if (!std::ranges::all_of(allocations_, is_current)) {
    for (Target& target : targets_) {
      if (!target.is_list && target.stream.device == nullptr) continue;
      target.object = copy_to_current_streams(target.object);
      target.data = nullptr;
    }
  }
  allocations_.clear();
}

py::object RowOutput::build() const {
  py::list columns;
  for (const Target& target : targets_) columns.append(target.object);
  return builder_(columns);
}

void RowOutput::raise_mismatch(Bytes skeleton, std::size_t data_size) const {
  RowOutput other(1, read_layout_);
  other.start(skeleton, data_size);
  const std::string ours = describe();
  const std::string theirs = other.describe();
  throw py::value_error(
      "rows that were computed in different batches do not fit together: " +
      (ours == theirs
           ? "the structure of the output differs, or a table's columns, dtypes or categories do"
           : "one has " + ours + " and another has " + theirs) +
      ". A row's dtype, shape and structure must not depend on its batch. For outputs of varying "
      "length, return a list. Give a table fixed dtypes, with a fixed list of categories. With "
      "mask=, an axis may be the padded length, but not derived from it.");
}

std::string RowOutput::describe() const {
  std::string described;
  for (const Target& target : targets_) {
    // A table has a column with no data, which only carries its shape.
    if (targets_.size() > 1 && !target.is_list && target.row_size == 0) continue;
    if (!described.empty()) described += ", ";
    if (target.is_list) {
      described += "a list item";
      continue;
    }
    const py::object shape = py::tuple(target.object.attr("shape"))[py::slice(1, kMaxRank, 1)];
    described += py::str("{} of shape {}").format(target.object.attr("dtype"), shape);
  }
  return described;
}

}  // namespace servecore::bind

#include "bind/codec/encoder.h"

#include <algorithm>
#include <set>

#include "bind/codec/device_tensor.h"
#include "bind/python/gil.h"
#include "bind/python/threading.h"
#include "cuda/device_digest.h"

namespace servecore::bind {
namespace {

std::string subscript(PyObject* name) {
  py::object holder;
  if (!PyUnicode_CheckExact(name)) return "[" + std::string(py::repr(name)) + "]";
  return "[\"" + std::string(as_text(utf8_of(name, holder))) + "\"]";
}

[[noreturn]] void raise_changed() {
  PyErr_SetString(PyExc_RuntimeError, "a list or dict changed size while it was being cached");
  throw py::error_already_set();
}

bool has_text_names(PyObject* dict) {
  PyObject* name = nullptr;
  for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &name, nullptr) != 0;) {
    if (!PyUnicode_CheckExact(name)) return false;
  }
  return true;
}

}  // namespace

void raise_encode_error(const EncodeError& error, std::string_view root, std::string_view verb) {
  std::string path(root);
  std::string reason = error.reason;
  std::set<const void*> entered;
  for (auto step = error.path.rbegin(); step != error.path.rend(); ++step) {
    if (!entered.insert(step->container).second) {
      reason = "it is a cycle, leading back to a value that contains it.";
      break;
    }
    path += step->text;
  }
  const std::string message = "cannot " + std::string(verb) + " " + path + ": " + reason;
  const py::object text =
      own(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
  PyErr_SetObject(error.error_type, text.ptr());
  throw py::error_already_set();
}

void Encoder::raise(EncodeError error, std::string_view root) const {
  if (error.error_type == PyExc_TypeError) error.reason += advice();
  raise_encode_error(error, root);
}

Bytes utf8_beyond_ascii(PyObject* text, py::object& holder) {
  Py_ssize_t size = 0;
  if (const char* utf8 = PyUnicode_AsUTF8AndSize(text, &size)) {
    return as_bytes({utf8, static_cast<std::size_t>(size)});
  }
  PyErr_Clear();
  holder = own(PyUnicode_AsEncodedString(text, "utf-8", "surrogatepass"));
  return contents(holder);
}

void Encoder::value(PyObject* object, std::size_t depth) {
  if (depth > kMaxDepth) [[unlikely]] {
    throw EncodeError("it is nested more than 64 levels deep.", PyExc_ValueError);
  }
  if (++values_ > kMaxValues) [[unlikely]] {
    throw EncodeError("the tree has more than 16,777,216 values. Use arrays.", PyExc_ValueError);
  }
  const PyTypeObject* type = Py_TYPE(object);
  if (type == &PyUnicode_Type) {
    text(Kind::kStr, object);
  } else if (type == &PyArray_Type && try_plain_array(object)) {
    return;
  } else if (type == &PyDict_Type) {
    const ContainerLock lock(object);
    mapping(object, depth);
  } else if (type == &PyLong_Type) {
    integer(object);
  } else if (type == &PyFloat_Type) {
    head_.put_plain(Kind::kFloat);
    head_.put_plain(PyFloat_AS_DOUBLE(object));
    data_bytes_ += sizeof(double);
  } else if (type == &PyList_Type) {
    sequence(Kind::kList, object, depth);
  } else if (type == &PyTuple_Type) {
    sequence(Kind::kTuple, object, depth);
  } else if (type == &PyBytes_Type) {
    data(Kind::kBytes, contents(object), object);
  } else if (type == &PyBool_Type) {
    head_.put_plain(object == Py_True ? Kind::kTrue : Kind::kFalse);
    ++data_bytes_;
  } else if (object == Py_None) {
    head_.put_plain(Kind::kNone);
  } else if (!try_tensor(object)) {
    node(object, depth);
  }
}

[[gnu::noinline]] void Encoder::integer(PyObject* object) {
  int overflow = 0;
  const std::int64_t small = PyLong_AsLongLongAndOverflow(object, &overflow);
  if (overflow != 0) return text(Kind::kBigInt, own(PyNumber_ToBase(object, 16)).ptr());
  head_.put_plain(Kind::kInt);
  head_.put_plain(small);
  data_bytes_ += sizeof small;
}

[[gnu::always_inline]] inline void Encoder::text(Kind kind, PyObject* object) {
  py::object holder;
  const Bytes bytes = utf8_of(object, holder);
  data(kind, bytes, holder ? holder.ptr() : object);
}

[[gnu::always_inline]] inline void Encoder::data(Kind kind, Bytes bytes, py::handle owner) {
  head_.put_counted(kind, bytes.size());
  if (bytes.size() > kInlineBytes) return buffer(StridedView(bytes), owner);
  head_.put(bytes);
  data_bytes_ += bytes.size();
}

// A fast path for the commonest value, a contiguous NumPy array of a builtin dtype. It needs no
// Tensor. Returns false for any other array.
[[gnu::always_inline]] inline bool Encoder::try_plain_array(PyObject* object) {
  auto* array = reinterpret_cast<PyArrayObject*>(object);
  if (!PyArray_IS_C_CONTIGUOUS(array) || !has_code(PyArray_DESCR(array))) return false;
  const Extents shape(PyArray_DIMS(array), static_cast<std::size_t>(PyArray_NDIM(array)));
  auto size = static_cast<std::size_t>(PyArray_ITEMSIZE(array));
  for (const std::int64_t extent : shape) size *= static_cast<std::size_t>(extent);
  const ElementType type{.code = static_cast<std::uint8_t>(PyArray_TYPE(array)), .named = {}};
  tensor(type, shape, StridedView({static_cast<const std::byte*>(PyArray_DATA(array)), size}),
         object);
  return true;
}

// Not inlined, to keep a Tensor out of the stack frame of each level of recursion.
[[gnu::noinline]] bool Encoder::try_tensor(PyObject* object) {
  Tensor view;
  if (!view_tensor(object, view)) return false;
  write_tensor_head(head_, view.type, view.shape());
  if (view.stream.device == nullptr) {
    buffer(view.data_view(), view.owner);
  } else {
    device_buffer(view.stream, {view.data, view.data_view().size()}, view.owner);
  }
  return true;
}

[[gnu::noinline]] void Encoder::sequence(Kind kind, PyObject* items, std::size_t depth) {
  const ContainerLock lock(items);
  const Py_ssize_t count = Py_SIZE(items);
  head_.put_counted(kind, static_cast<std::uint64_t>(count));
  for (Py_ssize_t index = 0; index < count; ++index) {
    try {
      value(keep(PySequence_Fast_GET_ITEM(items, index)).ptr(), depth + 1);
    } catch (EncodeError& error) {
      error.path.push_back({items, "[" + std::to_string(index) + "]"});
      throw;
    }
    if (Py_SIZE(items) != count) raise_changed();
  }
}

[[gnu::noinline]] void Encoder::mapping(PyObject* dict, std::size_t depth) {
  Py_ssize_t left = PyDict_GET_SIZE(dict);
  head_.put_counted(Kind::kDict, static_cast<std::uint64_t>(left));
  const Py_ssize_t count = left;
  PyObject* name = nullptr;
  PyObject* child = nullptr;
  for (Py_ssize_t at = 0; left > 0 && PyDict_Next(dict, &at, &name, &child) != 0; --left) {
    item(dict, keep(name).ptr(), keep(child).ptr(), depth);
  }
  if (left != 0 || PyDict_GET_SIZE(dict) != count) raise_changed();
}

[[gnu::always_inline]] inline void Encoder::item(PyObject* dict, PyObject* name, PyObject* child,
                                                 std::size_t depth) {
  bool named = false;
  try {
    const std::size_t data_before = data_bytes_;
    if (PyUnicode_CheckExact(name)) {
      text(Kind::kStr, name);
    } else {
      value(name, depth + 1);
    }
    data_bytes_ = data_before;
    named = true;
    if (PyArray_CheckExact(child) && depth < kMaxDepth && values_ < kMaxValues &&
        try_plain_array(child)) {
      ++values_;
    } else {
      value(child, depth + 1);
    }
  } catch (EncodeError& error) {
    error.path.push_back({dict, named ? subscript(name) : ".keys()"});
    throw;
  }
}

[[gnu::noinline]] void Encoder::node(PyObject* object, std::size_t depth) {
  const py::tuple parts = checked_hook_result(hooks.split_node(py::handle(object), is_key()));
  const py::bytes name = parts[0];
  const py::tuple children = parts[1];
  head_.put_plain(Kind::kNode);
  head_.put_framed(contents(name));
  head_.put_count(children.size());
  for (std::size_t index = 0; index < children.size(); ++index) {
    try {
      value(children[index].ptr(), depth + 1);
    } catch (EncodeError& error) {
      const py::tuple fields = parts[2];
      error.path.push_back({object, fields.empty() ? "" : "." + fields[index].cast<std::string>()});
      throw;
    }
  }
}

void Encoder::sorted_tree(PyObject* object, std::string_view root) try {
  if (!PyDict_CheckExact(object)) return value(object, 0);
  const ContainerLock lock(object);
  if (PyDict_GET_SIZE(object) < 2 || !has_text_names(object)) return mapping(object, 0);
  sorted_mapping(object);
} catch (const EncodeError& error) {
  raise(error, root);
}

[[gnu::noinline]] void Encoder::sorted_mapping(PyObject* object) {
  std::vector<std::pair<py::object, py::object>> items;
  items.reserve(static_cast<std::size_t>(PyDict_GET_SIZE(object)));
  for (const auto [name, child] : py::reinterpret_borrow<py::dict>(object)) {
    items.emplace_back(keep(name.ptr()), keep(child.ptr()));
  }
  std::sort(items.begin(), items.end(), [](const auto& left, const auto& right) {
    return PyUnicode_Compare(left.first.ptr(), right.first.ptr()) < 0;
  });
  head_.put_counted(Kind::kDict, items.size());
  for (const auto& [name, child] : items) {
    item(object, name.ptr(), child.ptr(), 0);
    if (std::exchange(is_first_item_uncounted_, false)) data_bytes_ = 0;
  }
}

void RequestEncoder::buffer(const StridedView& source, py::handle /*owner*/) {
  if (keeps(source.size())) {
    copy(source, head_.extend(source.size()));
    data_bytes_ += source.size();
    return;
  }
  digest(without_gil_if_large(
      source.size(), [&] { return source.digest(store_->digest_path(), store_->secret()); }));
}

void RequestEncoder::device_buffer(const cuda::Stream& stream, Bytes bytes, py::handle /*owner*/) {
  if (keeps(bytes.size())) {
    copy_to_host(stream, bytes, head_.extend(bytes.size()));
    data_bytes_ += bytes.size();
    return;
  }
  digest(digest_rows(stream, bytes.data(), bytes.size(), 1)[0]);
}

void RequestEncoder::copy_to_host(const cuda::Stream& stream, Bytes device_bytes,
                                  std::byte* out) const {
  if (device_bytes.empty()) return;
  without_gil([&] {
    const cuda::Device::Current current(*stream.device);
    cuda::Transfer transfer;
    transfer.read_tensor(stream, out, device_bytes, cuda::kPageableHost);
    transfer.wait();
    store_->reap();
  });
}

std::vector<Digest> RequestEncoder::digest_rows(const cuda::Stream& stream, const std::byte* data,
                                                std::size_t row_bytes, std::size_t rows) const {
  return without_gil([&] {
    const cuda::Device::Current current(*stream.device);
    std::vector<Digest> digests =
        cuda::digest_rows(stream, data, row_bytes, rows, store_->secret());
    store_->reap();
    return digests;
  });
}

void RequestEncoder::shorten_to_digest() {
  if (exact_ || data_bytes_ <= kInlineBytes) return;
  const Digest digest = key({}).digest;
  head_.clear();
  head_.put_plain(Kind::kNone);  // unambiguous: a full head starts with a kStr model name
  head_.put_plain(digest);
  data_bytes_ = sizeof digest;
}

void ResponseEncoder::buffer(const StridedView& source, py::handle owner) {
  // A broadcast array can have any nominal size. Saturate the total so that it cannot overflow, and
  // let the store or the allocator reject it.
  constexpr std::size_t kHuge = std::size_t{1} << 60U;
  body_size_ = std::min(align_up(body_size_) + std::min(source.size(), kHuge), kHuge);
  buffers_.push_back({.source = source, .owner = keep(owner.ptr())});
}

void ResponseEncoder::write(std::byte* head, std::byte* body) const {
  std::memcpy(head, head_.bytes().data(), head_.size());
  std::size_t end = 0;
  for (const Buffer& buffer : buffers_) {
    std::fill(body + end, body + align_up(end), std::byte{});
    buffer.source.copy_to(body + align_up(end));
    end = align_up(end) + buffer.source.size();
  }
  if (device_buffers_.empty()) return;
  head[0] |= std::byte{kHasDevicePart};
  std::memcpy(head + head_.size(), &device_size_, sizeof device_size_);
  std::fill(body + end, body + align_up(end), std::byte{});
}

void ResponseEncoder::device_buffer(const cuda::Stream& stream, Bytes bytes, py::handle owner) {
  device_size_ = align_up(device_size_) + bytes.size();
  device_buffers_.push_back({.stream = stream, .bytes = bytes, .owner = keep(owner.ptr())});
}

void ResponseEncoder::add_device_copies(cuda::Transfer& transfer, std::byte* device_part,
                                        cuda::Location location) const {
  std::size_t end = 0;
  for (const DeviceBuffer& buffer : device_buffers_) {
    if (location < 0) std::fill(device_part + end, device_part + align_up(end), std::byte{});
    transfer.read_tensor(buffer.stream, device_part + align_up(end), buffer.bytes, location);
    end = align_up(end) + buffer.bytes.size();
  }
}

py::bytes ResponseEncoder::flat(bool with_device_part) const {
  const std::uint64_t head_bytes = head_size();
  const std::size_t head_end = sizeof head_bytes + head_bytes;
  const std::size_t size = align_up(head_end) + body_size(with_device_part);
  py::object flat = own(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(size)));
  auto* out = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(flat.ptr()));
  std::byte* body = out + align_up(head_end);
  std::memcpy(out, &head_bytes, sizeof head_bytes);
  std::fill(out + head_end, body, std::byte{});
  without_gil_if_large(size, [&] { write(out + sizeof head_bytes, body); });
  if (with_device_part && device_size_ > 0) {
    without_gil([&] {
      cuda::Transfer transfer;
      add_device_copies(transfer, body + body_size(false), cuda::kPageableHost);
      transfer.wait();
    });
  }
  return flat;
}

py::list ResponseEncoder::pieces() const {
  const auto is_zero_copy = [](const Buffer& buffer) {
    return buffer.source.size() >= kZeroCopyBytes && buffer.source.contiguous();
  };
  const std::uint64_t head_bytes = head_.size();
  const std::size_t body_start = align_up(sizeof head_bytes + head_bytes);
  std::size_t copied_size = body_start + body_size_;
  for (const Buffer& buffer : buffers_)
    copied_size -= is_zero_copy(buffer) ? buffer.source.size() : 0;

  // Everything that is copied goes into one allocation. The pieces between the zero-copy buffers
  // are views of it.
  const py::object copied =
      own(PyBytes_FromStringAndSize(nullptr, static_cast<Py_ssize_t>(copied_size)));
  auto* start = reinterpret_cast<std::byte*>(PyBytes_AS_STRING(copied.ptr()));
  std::memcpy(start, &head_bytes, sizeof head_bytes);
  std::byte* out = std::ranges::copy(head_.bytes(), start + sizeof head_bytes).out;
  py::list pieces;
  const auto add = [&](Bytes bytes, py::handle owner) {
    const std::int64_t size = std::ssize(bytes);
    if (size > 0)
      pieces.append(borrow_array(coded_dtype(NPY_UBYTE), {&size, 1}, bytes.data(), owner));
  };
  out = std::fill_n(out, start + body_start - out, std::byte{});
  std::size_t end = 0;
  for (const Buffer& buffer : buffers_) {
    out = std::fill_n(out, align_up(end) - end, std::byte{});
    end = align_up(end) + buffer.source.size();
    if (is_zero_copy(buffer)) {
      add({start, out}, copied);
      add(*buffer.source.contiguous(), buffer.owner);
      start = out;
    } else {
      copy(buffer.source, out);
      out += buffer.source.size();
    }
  }
  add({start, out}, copied);
  return pieces;
}

}  // namespace servecore::bind

#include "bind/codec/decoder.h"

#include <array>

#include "bind/codec/device_tensor.h"
#include "bind/codec/hooks.h"
#include "bind/codec/tensor.h"
#include "bind/codec/torch.h"
#include "bind/python/gil.h"
#include "bind/python/threading.h"

namespace servecore::bind {
namespace {

py::object decode_text(Bytes bytes) {
  return own(PyUnicode_DecodeUTF8(as_text(bytes).data(), std::ssize(bytes), "surrogatepass"));
}

using RecentNames = PerThread<std::array<PyObject*, 256>>;
RecentNames& recent_names = *new RecentNames();  // never destroyed, since threads may outlive it

// Responses repeat a few dict keys. Reusing their str objects saves an allocation and a hash for
// each. Requires: `bytes` is not empty.
[[gnu::always_inline]] inline py::object recent_name(Bytes bytes) {
  auto& recent = recent_names.local();
  const auto ends =
      static_cast<std::size_t>(bytes.front()) + (31 * static_cast<std::size_t>(bytes.back()));
  PyObject*& known = recent[((ends * 7) + bytes.size()) % recent.size()];
  if (known != nullptr && same_bytes(bytes, ascii_of(known))) return keep(known);
  py::object name = decode_text(bytes);
  if (PyUnicode_IS_COMPACT_ASCII(name.ptr())) Py_XSETREF(known, name.inc_ref().ptr());
  return name;
}

}  // namespace

Encoded Encoded::from_flat(Bytes flat) {
  Reader reader(flat);
  const Bytes head = reader.take(reader.take_plain<std::uint64_t>());
  const std::size_t head_end = flat.size() - reader.rest().size();
  reader.take(align_up(head_end) - head_end);
  return {.head = head, .body = reader.rest()};
}

[[gnu::noinline]] py::object decode_flat(Bytes flat, py::handle body_owner) {
  DeviceSource device;
  Encoded encoded = Encoded::from_flat(flat);
  encoded.device = &device;
  Decoder decoder(encoded);
  decoder.adopt(body_owner);
  py::object tree = decoder.whole();
  if (!device.transfer.empty()) without_gil([&] { device.transfer.wait(); });
  return tree;
}

[[gnu::noinline]] py::object copy_to_current_streams(py::object value) {
  ResponseEncoder encoder;
  encoder.tree(value.ptr(), [] { return "response"; });
  if (encoder.device_buffers().empty()) return value;
  const py::bytes flat = encoder.flat(false);
  DeviceSource device;
  device.in_place = encoder.device_buffers();
  Encoded encoded = Encoded::from_flat(contents(flat));
  encoded.device = &device;
  py::object copied = Decoder(encoded).whole();
  without_gil([&] { device.transfer.wait(); });
  return copied;
}

Decoder::Decoder(const Encoded& encoded, py::handle lender)
    : head_(encoded.head), body_(encoded.body), body_size_(encoded.body.size()), lender_(lender) {
  if (head_.take_plain<std::uint8_t>() != kFormatVersion) [[unlikely]]
    find_device_part(encoded);
}

[[gnu::noinline]] void Decoder::find_device_part(const Encoded& encoded) {
  if (encoded.head[0] != std::byte{kFormatVersion | kHasDevicePart} || encoded.device == nullptr) {
    malformed("another format version");
  }
  device_ = encoded.device;
  const Bytes values = head_.take(head_.rest().size() - sizeof(std::uint64_t));
  device_size_ = head_.take_plain<std::uint64_t>();
  head_ = Reader(values);
  if (!device_->in_place.empty()) return;
  if (!device_->arena.empty()) {
    device_part_ = Reader(device_->arena).take(device_size_).data();
    return;
  }
  body_size_ -= device_size_;
  const Bytes host_part = body_.take(body_size_);
  device_part_ = body_.rest().data();
  body_ = Reader(host_part);
}

void Decoder::copy_device_buffer(std::size_t size, const cuda::Stream& stream, std::byte* to) {
  const std::size_t start = align_up(device_end_);
  if (device_ == nullptr || start > device_size_ || size > device_size_ - start) {
    malformed("a device tensor has no data");
  }
  device_end_ = start + size;
  if (device_part_ != nullptr) {
    return device_->transfer.write_tensor(stream, to, {device_part_ + start, size},
                                          device_->location);
  }
  if (device_->in_place.empty()) return;  // the device part is empty
  const DeviceBuffer& made = device_->in_place.front();
  device_->in_place = device_->in_place.subspan(1);
  if (made.stream != stream) device_->transfer.wait_for(made.stream);
  device_->transfer.write_tensor(stream, to, made.bytes.first(size), made.stream.device->ordinal());
}

[[gnu::noinline]] py::object Decoder::device_tensor() {
  Tensor described;
  const std::size_t size = read_tensor_head(head_, Kind::kDevice, described);
  if (device_ == nullptr || size > device_size_) malformed("a device tensor has no data");
  const NewDeviceTensor& made =
      device_->made.emplace_back(new_device_tensor(described.type, described.shape()));
  copy_device_buffer(size, made.stream, made.data);
  return made.object;
}

py::object Decoder::whole() {
  py::object tree = value();
  expect_end();
  return tree;
}

void Decoder::expect_end() const {
  const std::size_t padding = device_ == nullptr ? 0 : kGranule - 1;
  if (!head_.rest().empty() || body_.rest().size() > padding) malformed("bytes are left over");
}

// Reads a container's length. Each child takes at least one byte, which bounds how much a false
// length can make us allocate.
Py_ssize_t Decoder::count() {
  const std::uint64_t count = head_.take_count();
  values_ += count;
  if (count > head_.rest().size() || values_ > kMaxValues) malformed("a count is too large");
  return static_cast<Py_ssize_t>(count);
}

Bytes Decoder::data() {
  const std::uint64_t size = head_.take_count();
  return size > kInlineBytes ? buffer(size) : head_.take(size);
}

py::object Decoder::value(std::size_t depth) {
  if (depth > kMaxDepth) malformed("it is nested too deeply");
  switch (const auto kind = head_.take_plain<Kind>()) {
    case Kind::kNone: return py::none();
    case Kind::kFalse: return keep(Py_False);
    case Kind::kTrue: return keep(Py_True);
    case Kind::kInt: return own(PyLong_FromLongLong(head_.take_plain<std::int64_t>()));
    case Kind::kFloat: return own(PyFloat_FromDouble(head_.take_plain<double>()));
    case Kind::kBigInt: return own(PyLong_FromUnicodeObject(decode_text(data()).ptr(), 16));
    case Kind::kStr: return decode_text(data());
    case Kind::kBytes: {
      const Bytes bytes = data();
      if (bytes.size() < kReleaseGilBytes) return py::bytes(as_text(bytes));
      py::object copied = own(PyBytes_FromStringAndSize(nullptr, std::ssize(bytes)));
      copy(StridedView(bytes), reinterpret_cast<std::byte*>(PyBytes_AS_STRING(copied.ptr())));
      return copied;
    }
    case Kind::kList: return sequence(PyList_New, depth);
    case Kind::kTuple: return sequence(PyTuple_New, depth);
    case Kind::kDict: return mapping(depth);
    case Kind::kNode: return node(depth);
    case Kind::kArray:
    case Kind::kScalar:
    case Kind::kTorch: return tensor(kind);
    case Kind::kDevice: return device_tensor();
    default: malformed("unknown kind of value");
  }
}

[[gnu::always_inline]] inline py::object Decoder::name(std::size_t depth) {
  constexpr std::size_t kMaxReusedLength = 64;
  Reader ahead = head_;
  if (ahead.take_plain<Kind>() != Kind::kStr) return value(depth);
  const std::size_t size = ahead.take_plain<std::uint8_t>();
  if (size == 0 || size > kMaxReusedLength) return value(depth);
  const Bytes bytes = ahead.take(size);
  head_ = ahead;
  return recent_name(bytes);
}

// A fast path for the commonest value, a NumPy array of a builtin dtype with few axes. For any
// other value it returns null and consumes no input.
[[gnu::always_inline]] inline py::object Decoder::try_plain_array() {
  constexpr std::size_t kFewAxes = 4;
  Reader in = head_;
  if (in.rest().size() < 3) return {};
  const auto [kind, code, rank] = in.take_plain<std::array<std::uint8_t, 3>>();
  if (Kind{kind} != Kind::kArray || !has_code(code) || rank > kFewAxes) return {};
  PyArray_Descr* dtype = coded_dtype(code);
  std::array<std::int64_t, kFewAxes> extents;
  auto size = static_cast<std::size_t>(PyDataType_ELSIZE(dtype));
  for (std::size_t axis = 0; axis < rank; ++axis) {
    extents[axis] = static_cast<std::int64_t>(in.take_count());
    if (__builtin_mul_overflow(size, extents[axis], &size)) malformed("a tensor is too large");
  }
  head_ = in;
  const Bytes bytes = buffer(size);
  if (lender_) return borrow_array(dtype, {extents.data(), rank}, bytes.data(), lender_);
  if (size >= kZeroCopyBytes && body_owner_) return adopted(dtype, {extents.data(), rank}, bytes);
  py::object array = new_array(dtype, {extents.data(), rank}, nullptr);
  copy(StridedView(bytes), data_of(array));
  return array;
}

[[gnu::always_inline]] inline py::object Decoder::mapping(std::size_t depth) {
  py::object dict = own(PyDict_New());
  for (Py_ssize_t left = count(); left > 0; --left) {
    const py::object key = name(depth + 1);
    const py::object array = try_plain_array();
    check(PyDict_SetItem(dict.ptr(), key.ptr(), array ? array.ptr() : value(depth + 1).ptr()));
  }
  return dict;
}

[[gnu::noinline]] py::object Decoder::sequence(PyObject* (*make)(Py_ssize_t), std::size_t depth) {
  const Py_ssize_t size = count();
  py::object items = own(make(size));
  if (size == 0) return items;
  // Decoding an item may run Python code, which must not find the half-filled container through the
  // garbage collector.
  PyObject_GC_UnTrack(items.ptr());
  for (Py_ssize_t index = 0; index < size; ++index) {
    PySequence_Fast_ITEMS(items.ptr())[index] = value(depth + 1).release().ptr();
  }
  PyObject_GC_Track(items.ptr());
  return items;
}

[[gnu::noinline]] py::object Decoder::node(std::size_t depth) {
  const py::object codec = hooks.resolve_node(py::bytes(as_text(head_.take_framed())));
  // Unless its codec allows borrowing, a node gets copies: its rebuild hook might pass a view to a
  // library that ignores the read-only flag.
  const py::handle lender = lender_;
  if (lender && !codec.attr("may_borrow").cast<bool>()) lender_ = {};
  const py::object children = sequence(PyTuple_New, depth);
  lender_ = lender;
  // The rebuild hook may use its device tensors.
  if (device_ != nullptr) without_gil([&] { device_->transfer.launch(); });
  return codec.attr("rebuild")(children);
}

[[gnu::noinline]] py::object Decoder::adopted(PyArray_Descr* dtype, Extents shape,
                                              Bytes bytes) const {
  py::object array = borrow_array(dtype, shape, bytes.data(), body_owner_);
  PyArray_ENABLEFLAGS(reinterpret_cast<PyArrayObject*>(array.ptr()), NPY_ARRAY_WRITEABLE);
  return array;
}

// Not inlined, to keep a Tensor out of the stack frame of each level of recursion.
//
// `flatten` inlines every callee into this function. A callee that makes heavy use of pybind11 must
// therefore be gnu::noinline, or linking takes many minutes.
[[gnu::noinline, gnu::flatten]] py::object Decoder::tensor(Kind kind) {
  Tensor described;
  const Bytes bytes = buffer(read_tensor_head(head_, kind, described));
  if (lender_ && kind == Kind::kArray) {
    return borrow_array(dtype_of(described.type), described.shape(), bytes.data(), lender_);
  }
  if (bytes.size() >= kZeroCopyBytes && body_owner_ && kind != Kind::kScalar) {
    if (kind == Kind::kArray) return adopted(dtype_of(described.type), described.shape(), bytes);
    const std::int64_t size = std::ssize(bytes);
    return torch_over(adopted(coded_dtype(NPY_UBYTE), {&size, 1}, bytes), described.type,
                      described.shape());
  }
  NewTensor made = new_tensor(described.type, described.shape());
  copy(StridedView(bytes), made.data);
  if (kind != Kind::kScalar) return std::move(made.object);
  return own(PyArray_ToScalar(made.data, reinterpret_cast<PyArrayObject*>(made.object.ptr())));
}

}  // namespace servecore::bind

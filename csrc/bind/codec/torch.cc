#include "bind/codec/torch.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <memory>
#include <mutex>

#include "bind/codec/dlpack.h"
#include "bind/codec/hooks.h"

namespace servecore::bind {
namespace {

struct TorchDtype {
  const char* name;
  std::uint8_t dlpack_code;
  std::uint8_t bits;
};

// A dtype's index in this table is its code in the encoding, so only append to the table.
constexpr auto kTorchDtypes = std::to_array<TorchDtype>({
    {"float32", 2, 32},        {"int64", 0, 64},
    {"float16", 2, 16},        {"bfloat16", 4, 16},
    {"float64", 2, 64},        {"int32", 0, 32},
    {"int16", 0, 16},          {"int8", 0, 8},
    {"uint8", 1, 8},           {"bool", 6, 8},
    {"uint16", 1, 16},         {"uint32", 1, 32},
    {"uint64", 1, 64},         {"complex32", 5, 32},
    {"complex64", 5, 64},      {"complex128", 5, 128},
    {"float8_e4m3fn", 10, 8},  {"float8_e4m3fnuz", 11, 8},
    {"float8_e5m2", 12, 8},    {"float8_e5m2fnuz", 13, 8},
    {"float8_e8m0fnu", 14, 8},
});
constexpr std::uint8_t kDlpackComplex = 5;

// These references are never released.
struct Torch {
  py::handle tensor_type;
  const dlpack::ExchangeApi* exchange = nullptr;  // older releases have capsules only
  py::handle to_capsule;
  py::handle from_capsule;
  py::handle get_dtype;
  py::handle is_conj;
  py::handle is_neg;
  py::handle get_storage;
  std::array<py::handle, kTorchDtypes.size()> dtypes;
};

Torch torch;  // written once, before `has_torch` is set
std::atomic<bool> has_torch = false;

bool find_torch() {
  if (has_torch) return true;
  const py::object module = hooks.find_torch();
  if (module.is_none()) return false;
  const py::object tensor_type = module.attr("Tensor");
  const auto forever = [](py::object object) { return object.release(); };
  Torch found{.tensor_type = forever(tensor_type),
              .to_capsule = forever(module.attr("utils").attr("dlpack").attr("to_dlpack")),
              .from_capsule = forever(module.attr("from_dlpack")),
              .get_dtype = forever(tensor_type.attr("dtype")),
              .is_conj = forever(tensor_type.attr("is_conj")),
              .is_neg = forever(tensor_type.attr("is_neg")),
              .get_storage = forever(tensor_type.attr("untyped_storage")),
              .dtypes = {}};
  for (std::size_t code = 0; code < kTorchDtypes.size(); ++code) {
    found.dtypes[code] = forever(py::getattr(module, kTorchDtypes[code].name, py::none()));
  }
  found.exchange = exchange_api_of(tensor_type);
  static std::once_flag once;
  std::call_once(once, [&] { torch = found; });
  has_torch = true;
  return true;
}

bool returns_true(py::handle method, py::handle tensor) {
  return own(PyObject_CallOneArg(method.ptr(), tensor.ptr())).ptr() == Py_True;
}

// Compares dtype objects by identity, because DLPack reports some of PyTorch's dtypes as others.
std::uint8_t dtype_code(PyObject* tensor) {
  PyObject* descriptor = torch.get_dtype.ptr();
  const py::object dtype =
      own(Py_TYPE(descriptor)->tp_descr_get(descriptor, tensor, torch.tensor_type.ptr()));
  const auto* found =
      std::ranges::find(torch.dtypes, dtype.ptr(), [](py::handle known) { return known.ptr(); });
  if (found == torch.dtypes.end()) {
    throw EncodeError("tensors of " + std::string(py::str(dtype)) + " are not supported.");
  }
  return static_cast<std::uint8_t>(found - torch.dtypes.begin());
}

// The result's shape and strides are valid while `holder` lives, and `holder` may be replaced with
// a capsule. Its data is valid while `storage` lives. Holding the tensor would not be enough, since
// another thread may give it new storage at any time.
dlpack::Tensor export_tensor(py::object& holder, py::object& storage) try {
  storage = own(PyObject_CallOneArg(torch.get_storage.ptr(), holder.ptr()));
  if (torch.exchange == nullptr) {
    holder = torch.to_capsule(holder);
    return py::capsule(holder).get_pointer<dlpack::LegacyTensor>()->tensor;
  }
  dlpack::Tensor tensor{};
  if (torch.exchange->view(holder.ptr(), &tensor) != 0) throw py::error_already_set();
  return tensor;
} catch (py::error_already_set& error) {
  if (!error.matches(PyExc_Exception)) throw;
  const std::string cause = py::str(error.value());
  throw EncodeError("only dense tensors with data can be cached (" +
                    cause.substr(0, cause.find('\n')) + ").");
}

// One allocation holds a new tensor's DLPack record, shape, strides and data.
template <class Record>
Record* allocate_record(const ElementType& type, Extents shape) {
  std::size_t size = type.size;
  for (const std::int64_t extent : shape) size *= static_cast<std::size_t>(extent);
  const std::size_t front = sizeof(Record) + (2 * shape.size_bytes());
  auto* record = static_cast<Record*>(std::malloc(front + kGranule + size));
  if (record == nullptr) throw std::bad_alloc();

  auto* extents = reinterpret_cast<std::int64_t*>(record + 1);
  std::int64_t* strides = extents + shape.size();
  std::int64_t stride = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    extents[axis] = shape[axis];
    strides[axis] = stride;
    stride *= std::max<std::int64_t>(shape[axis], 1);
  }
  const TorchDtype& dtype = kTorchDtypes[type.code];
  *record = {};
  record->deleter = [](Record* self) { std::free(self); };
  record->tensor = {
      .data = reinterpret_cast<void*>(align_up(reinterpret_cast<std::uintptr_t>(record) + front)),
      .device_type = dlpack::kCpu,
      .device_id = 0,
      .rank = static_cast<std::int32_t>(shape.size()),
      .type = {.code = dtype.dlpack_code, .bits = dtype.bits, .lanes = 1},
      .shape = extents,
      .strides = strides,
      .byte_offset = 0};
  return record;
}

void free_unless_consumed(PyObject* capsule) {
  if (PyCapsule_IsValid(capsule, "dltensor")) std::free(PyCapsule_GetPointer(capsule, "dltensor"));
}

}  // namespace

bool is_torch_tensor(PyObject* object) {
  if (!has_torch && (std::string_view(Py_TYPE(object)->tp_name) != "Tensor" || !find_torch())) {
    return false;
  }
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == torch.tensor_type.ptr();
}

bool view_torch(PyObject* object, Tensor& out) {
  out.type.kind = Kind::kTorch;
  out.type.code = dtype_code(object);
  const TorchDtype& dtype = kTorchDtypes[out.type.code];
  out.type.size = dtype.bits / 8U;

  // DLPack drops PyTorch's lazy conjugate and negate flags, so apply them first.
  py::object resolved = keep(object);
  if (dtype.dlpack_code == kDlpackComplex && returns_true(torch.is_conj, resolved)) {
    resolved = resolved.attr("resolve_conj")();
  }
  if (returns_true(torch.is_neg, resolved)) resolved = resolved.attr("resolve_neg")();

  const dlpack::Tensor tensor = export_tensor(resolved, out.owner);
  if (tensor.device_type == dlpack::kCuda) return false;
  if (tensor.device_type != dlpack::kCpu && tensor.device_type != dlpack::kPinnedHost) {
    throw EncodeError("it is on " + std::string(py::str(py::handle(object).attr("device"))) +
                      ", and only CPU and CUDA tensors can be cached. Move it with .cpu().");
  }
  out.rank = static_cast<std::size_t>(tensor.rank);
  if (out.rank > kMaxRank) throw EncodeError("it has more than 64 axes.", PyExc_ValueError);
  std::int64_t elements = 1;
  for (std::size_t axis = out.rank; axis-- > 0;) {
    out.extents[axis] = tensor.shape[axis];
    out.strides[axis] = (tensor.strides == nullptr ? elements : tensor.strides[axis]) *
                        static_cast<std::int64_t>(out.type.size);
    elements *= tensor.shape[axis];
  }
  if (tensor.data == nullptr && elements > 0) throw EncodeError("the tensor has no data.");
  out.data = static_cast<const std::byte*>(tensor.data) + tensor.byte_offset;
  return true;
}

[[gnu::noinline]] std::size_t torch_element_size(std::uint8_t code) {
  if (!find_torch()) malformed("it holds a PyTorch tensor, and torch is not imported");
  if (code >= kTorchDtypes.size() || torch.dtypes[code].is_none()) malformed("unknown dtype");
  return kTorchDtypes[code].bits / 8U;
}

[[gnu::noinline]] NewTensor new_torch(const ElementType& type, Extents shape) {
  if (torch.exchange == nullptr) {
    auto* record = allocate_record<dlpack::LegacyTensor>(type, shape);
    auto* data = static_cast<std::byte*>(record->tensor.data);
    const py::object capsule = own(PyCapsule_New(record, "dltensor", free_unless_consumed));
    return {.object = torch.from_capsule(capsule), .data = data};
  }
  auto* record = allocate_record<dlpack::VersionedTensor>(type, shape);
  auto* data = static_cast<std::byte*>(record->tensor.data);
  record->version = {.major = dlpack::kMajorVersion, .minor = 0};
  void* object = nullptr;
  if (torch.exchange->import_owned(record, &object) != 0) throw py::error_already_set();
  return {.object = own(static_cast<PyObject*>(object)), .data = data};
}

[[gnu::noinline]] py::object torch_over(py::handle bytes, const ElementType& type, Extents shape) {
  py::list extents;
  for (const std::int64_t extent : shape) extents.append(extent);
  const py::object flat = hooks.find_torch().attr("from_numpy")(bytes);
  return flat.attr("view")(torch.dtypes[type.code]).attr("view")(extents).attr("detach")();
}

}  // namespace servecore::bind

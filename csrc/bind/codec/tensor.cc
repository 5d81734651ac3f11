#include "bind/codec/tensor.h"

#include "bind/codec/device_tensor.h"
#include "bind/codec/hooks.h"
#include "bind/codec/torch.h"

namespace servecore::bind {
namespace {

static_assert(std::is_same_v<npy_intp, std::int64_t>, "only 64-bit Linux is supported");

constexpr int kNumPyStringDType = 2056;

bool view_array(py::object owner, Kind kind, Tensor& out) {
  auto* array = reinterpret_cast<PyArrayObject*>(owner.ptr());
  PyArray_Descr* dtype = PyArray_DESCR(array);
  out.type.kind = kind;
  out.type.size = static_cast<std::size_t>(PyArray_ITEMSIZE(array));
  out.data = static_cast<const std::byte*>(PyArray_DATA(array));
  out.rank = static_cast<std::size_t>(PyArray_NDIM(array));
  for (std::size_t axis = 0; axis < out.rank; ++axis) {
    out.extents[axis] = PyArray_DIMS(array)[axis];
    out.strides[axis] = PyArray_STRIDES(array)[axis];
  }
  out.owner = std::move(owner);
  if (has_code(dtype)) {
    out.type.code = static_cast<std::uint8_t>(dtype->type_num);
    return true;
  }
  // Elements that hold pointers are left to the hooks.
  if (PyDataType_REFCHK(dtype) || dtype->type_num == kNumPyStringDType) return false;
  out.type.code = kNamedDtype;
  out.type.named =
      checked_hook_result(hooks.name_dtype(py::handle(reinterpret_cast<PyObject*>(dtype))));
  return true;
}

bool view_scalar(PyObject* scalar, Tensor& out) {
  // NumPy's str and bytes scalars are left to the hooks: as arrays they would lose trailing NULs.
  if (PyUnicode_Check(scalar) || PyBytes_Check(scalar)) return false;
  py::object array = own(PyArray_FromScalar(scalar, nullptr));
  const PyArray_Descr* dtype = PyArray_DESCR(reinterpret_cast<PyArrayObject*>(array.ptr()));
  return dtype->typeobj == Py_TYPE(scalar) && view_array(std::move(array), Kind::kScalar, out);
}

[[gnu::noinline]] py::object parse_dtype(Bytes name) {
  return hooks.parse_dtype(py::bytes(as_text(name)));
}

[[gnu::noinline]] void read_device_type(Bytes name, ElementType& type) {
  type.named = hooks.parse_device_type(py::bytes(as_text(name)));
  type.size = type.named.attr("item_size").cast<std::size_t>();
}

void read_numpy_type(Reader& in, ElementType& type) {
  if (type.code == kNamedDtype) [[unlikely]] {
    type.named = parse_dtype(in.take_framed());
  } else if (!has_code(type.code)) {
    malformed("unknown dtype");
  }
  type.size = static_cast<std::size_t>(PyDataType_ELSIZE(dtype_of(type)));
}

}  // namespace

bool view_tensor(PyObject* object, Tensor& out) {
  if (PyArray_CheckExact(object)) [[likely]]
    return view_array(keep(object), Kind::kArray, out);
  if (is_torch_tensor(object) && view_torch(object, out)) return true;
  if (PyArray_IsScalar(object, Generic)) return view_scalar(object, out);
  return view_device_tensor(object, out);
}

const dlpack::ExchangeApi* exchange_api_of(py::handle type) {
  const py::object capsule = py::getattr(type, "__dlpack_c_exchange_api__", py::none());
  if (!PyCapsule_CheckExact(capsule.ptr())) return nullptr;
  const auto* api = py::capsule(capsule).get_pointer<const dlpack::ExchangeApi>();
  return api->version.major == dlpack::kMajorVersion && api->view != nullptr ? api : nullptr;
}

NewTensor new_tensor(const ElementType& type, Extents shape) {
  if (type.kind == Kind::kTorch) return new_torch(type, shape);
  py::object array = new_array(dtype_of(type), shape, nullptr);
  std::byte* data = data_of(array);
  return {.object = std::move(array), .data = data};
}

std::size_t read_tensor_head(Reader& reader, Kind kind, Tensor& out) {
  Reader in = reader;  // a local copy can stay in registers
  out.type.kind = kind;
  out.type.code = in.take_plain<std::uint8_t>();
  if (kind == Kind::kTorch) {
    out.type.size = torch_element_size(out.type.code);
  } else if (kind == Kind::kDevice) {
    read_device_type(in.take_framed(), out.type);
  } else {
    read_numpy_type(in, out.type);
  }
  out.rank = in.take_count();
  if (out.rank > (kind == Kind::kScalar ? 0 : kMaxRank)) malformed("too many axes");
  // The overflow check skips zero extents, because the strides must fit even in an empty tensor.
  auto size = static_cast<std::int64_t>(out.type.size);
  bool empty = false;
  for (std::int64_t& extent : std::span(out.extents).first(out.rank)) {
    extent = static_cast<std::int64_t>(in.take_count());
    empty = empty || extent == 0;
    if (extent > 0 && __builtin_mul_overflow(size, extent, &size)) {
      malformed("a tensor is too large");
    }
  }
  reader = in;
  return empty ? 0 : static_cast<std::size_t>(size);
}

}  // namespace servecore::bind

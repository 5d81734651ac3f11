#include "bind/tensor.h"

#include "bind/hooks.h"
#include "bind/torch.h"

namespace servecore::bind {
namespace {

static_assert(std::is_same_v<npy_intp, std::int64_t>, "only 64-bit Linux is supported");

constexpr int kNumPyStringDType = 2056;

// NumPy's own type numbers for these are part of its ABI, so they serve as our codes.
bool has_code(int type_number) { return type_number <= NPY_CLONGDOUBLE || type_number == NPY_HALF; }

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
  if (has_code(dtype->type_num) && PyArray_ISNBO(dtype->byteorder) &&
      PyDataType_METADATA(dtype) == nullptr) [[likely]] {
    out.type.code = static_cast<std::uint8_t>(dtype->type_num);
    return true;
  }
  if (dtype->type_num == NPY_OBJECT || dtype->type_num == kNumPyStringDType) return false;
  out.type.code = kNamedDtype;
  out.type.named = unless_refused(hooks.name_dtype(py::handle(reinterpret_cast<PyObject*>(dtype))));
  return true;
}

bool view_scalar(PyObject* scalar, Tensor& out) {
  // An array of strings would lose a scalar's trailing NULs.
  if (PyUnicode_Check(scalar) || PyBytes_Check(scalar)) return false;
  py::object array = own(PyArray_FromScalar(scalar, nullptr));
  const PyArray_Descr* dtype = PyArray_DESCR(reinterpret_cast<PyArrayObject*>(array.ptr()));
  return dtype->typeobj == Py_TYPE(scalar) && view_array(std::move(array), Kind::kScalar, out);
}

// Returns a new reference.
PyArray_Descr* dtype_of(const ElementType& type) {
  if (type.code != kNamedDtype) return PyArray_DescrFromType(type.code);
  return reinterpret_cast<PyArray_Descr*>(type.named.inc_ref().ptr());
}

void read_numpy_type(Reader& in, ElementType& type) {
  if (type.code == kNamedDtype) {
    type.named = hooks.parse_dtype(py::bytes(as_text(in.take_framed())));
  } else if (!has_code(type.code)) {
    throw Malformed("unknown dtype");
  }
  PyArray_Descr* dtype = dtype_of(type);
  type.size = static_cast<std::size_t>(PyDataType_ELSIZE(dtype));
  Py_DECREF(dtype);
}

}  // namespace

bool view_tensor(PyObject* object, Tensor& out) {
  if (PyArray_CheckExact(object)) [[likely]]
    return view_array(keep(object), Kind::kArray, out);
  if (is_torch_tensor(object)) {
    view_torch(object, out);
    return true;
  }
  return PyArray_IsScalar(object, Generic) && view_scalar(object, out);
}

NewTensor new_tensor(const ElementType& type, Extents shape) {
  if (type.kind == Kind::kTorch) return new_torch(type, shape);
  py::object array =
      own(PyArray_NewFromDescr(&PyArray_Type, dtype_of(type), static_cast<int>(shape.size()),
                               shape.data(), nullptr, nullptr, 0, nullptr));
  void* data = PyArray_DATA(reinterpret_cast<PyArrayObject*>(array.ptr()));
  return {.object = std::move(array), .data = static_cast<std::byte*>(data)};
}

py::object borrow_array(const ElementType& type, Extents shape, const std::byte* data,
                        py::handle owner) {
  // The owner exports no buffer, so NumPy will refuse to make the array writeable.
  py::object array =
      own(PyArray_NewFromDescr(&PyArray_Type, dtype_of(type), static_cast<int>(shape.size()),
                               shape.data(), nullptr, const_cast<std::byte*>(data), 0, nullptr));
  check(
      PyArray_SetBaseObject(reinterpret_cast<PyArrayObject*>(array.ptr()), owner.inc_ref().ptr()));
  return array;
}

void write_tensor_head(Writer& out, const ElementType& type, Extents shape) {
  out.put_plain(type.kind);
  out.put_plain(type.code);
  if (type.code == kNamedDtype) out.put_framed(contents(type.named));
  out.put_count(shape.size());
  for (const std::int64_t extent : shape) out.put_count(static_cast<std::uint64_t>(extent));
}

std::size_t read_tensor_head(Reader& in, Kind kind, Tensor& out) {
  out.type.kind = kind;
  out.type.code = in.take_plain<std::uint8_t>();
  if (kind == Kind::kTorch) {
    out.type.size = torch_element_size(out.type.code);
  } else {
    read_numpy_type(in, out.type);
  }
  out.rank = in.take_count();
  if (out.rank > (kind == Kind::kScalar ? 0 : kMaxRank)) throw Malformed("too many axes");
  // Zero extents are left out of the product, since strides must fit even in an empty tensor.
  auto size = static_cast<std::int64_t>(out.type.size);
  bool empty = false;
  for (std::int64_t& extent : std::span(out.extents).first(out.rank)) {
    extent = static_cast<std::int64_t>(in.take_count());
    empty = empty || extent == 0;
    if (extent > 0 && __builtin_mul_overflow(size, extent, &size)) {
      throw Malformed("a tensor is too large");
    }
  }
  return empty ? 0 : static_cast<std::size_t>(size);
}

}  // namespace servecore::bind

#include "bind/codec/device_tensor.h"

#include <pybind11/stl.h>

#include "bind/codec/dlpack.h"
#include "bind/codec/hooks.h"
#include "bind/python/gil.h"

namespace servecore::bind {
namespace {

// Wraps a tensor library's error, such as running out of device memory, so that try_decode does not
// take it for a corrupt entry.
class LibraryFailure : public py::builtin_exception {
 public:
  explicit LibraryFailure(const py::error_already_set& error)
      : builtin_exception("a tensor library failed"), error_(error) {}

  void set_error() const override { error_.restore(); }

 private:
  mutable py::error_already_set error_;
};

// Fills in all of `out` except the dtype. The hooks make tensors contiguous, but JAX may choose
// another layout, so the strides are checked.
void view_dense(py::object dense, Tensor& out) {
  dlpack::Tensor tensor{};
  py::object capsule;
  if (const dlpack::ExchangeApi* api = exchange_api_of(py::type::handle_of(dense))) {
    if (api->view(dense.ptr(), &tensor) != 0 ||
        api->current_stream(tensor.device_type, tensor.device_id, &out.stream.handle) != 0) {
      raise_current();
    }
  } else {
    const py::tuple exported = hooks.export_device_tensor(dense);
    capsule = exported[0];
    const void* held = PyCapsule_GetPointer(capsule.ptr(), "dltensor");
    if (held == nullptr) raise_current();
    tensor = static_cast<const dlpack::LegacyTensor*>(held)->tensor;
    out.stream.synchronous = exported[1].is_none();
    out.stream.handle = out.stream.synchronous ? nullptr : PyLong_AsVoidPtr(exported[1].ptr());
  }
  out.rank = static_cast<std::size_t>(tensor.rank);
  if (out.rank > kMaxRank) throw EncodeError("it has more than 64 axes.", PyExc_ValueError);
  out.type.size = tensor.type.bits / 8U;
  auto stride = static_cast<std::int64_t>(out.type.size);
  for (std::size_t axis = out.rank; axis-- > 0;) {
    out.extents[axis] = tensor.shape[axis];
    out.strides[axis] = stride;
    stride *= tensor.shape[axis];
  }
  for (std::size_t axis = 0; axis < out.rank && stride > 0 && tensor.strides != nullptr; ++axis) {
    if (tensor.shape[axis] > 1 &&
        tensor.strides[axis] * static_cast<std::int64_t>(out.type.size) != out.strides[axis]) {
      throw py::type_error("cannot cache a device tensor whose layout is not row-major");
    }
  }
  out.data = static_cast<const std::byte*>(tensor.data) + tensor.byte_offset;
  out.owner = capsule ? py::make_tuple(dense, capsule) : dense;
  out.stream.device = &device_at(tensor.device_id);
}

}  // namespace

py::list cuda_function_names() {
  py::list names;
  for (const char* name : cuda::function_names()) names.append(name);
  return names;
}

cuda::Device& device_at(int ordinal) {
  const auto setup = [] { return py::module_::import("servecore.cache.cuda"); };
  if (!cuda::is_installed()) [[unlikely]] {
    const auto addresses =
        setup().attr("resolve_driver")(cuda_function_names()).cast<std::vector<std::uintptr_t>>();
    cuda::install(addresses);
  }
  cuda::Device& device = cuda::Device::get(ordinal);
  if (!device.has_kernels()) [[unlikely]] {
    const auto [major, minor] = device.compute_capability();
    const py::bytes cubin = setup().attr("compile_kernels")(major, minor);
    without_gil([&] { device.load_kernels(contents(cubin)); });
  }
  return device;
}

bool view_device_tensor(PyObject* object, Tensor& out) {
  const py::object described =
      checked_hook_result(hooks.describe_device_tensor(py::handle(object)));
  if (described.is_none()) return false;
  const py::tuple parts = described;
  view_dense(parts[1], out);
  out.type.kind = Kind::kDevice;
  out.type.code = kNamedDtype;
  out.type.named = parts[0];
  return true;
}

[[gnu::noinline]] NewDeviceTensor new_device_tensor(const ElementType& type, Extents shape) try {
  const py::tuple extents(shape.size());
  for (std::size_t axis = 0; axis < shape.size(); ++axis) extents[axis] = py::int_(shape[axis]);
  device_at(type.named.attr("device").cast<int>());  // first, for our clearer errors
  py::object object = type.named.attr("empty")(extents);
  Tensor view;
  view_dense(object, view);
  if (view.type.size != type.size) malformed("the library no longer makes this dtype");
  return {.object = std::move(object),
          .data = const_cast<std::byte*>(view.data),
          .stream = view.stream};
} catch (const py::error_already_set& error) {
  throw LibraryFailure(error);
}

[[gnu::noinline]] cuda::Stream current_stream_of(const NewDeviceTensor& tensor) {
  if (tensor.stream.synchronous) return tensor.stream;
  Tensor view;
  view_dense(tensor.object, view);
  return view.stream;
}

}  // namespace servecore::bind

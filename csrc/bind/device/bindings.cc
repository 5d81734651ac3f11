// Gives Python the kernels' source and the names of the driver functions, and raises CUDA failures
// as servecore.CudaError. Also exposes the device hash, for tests and benchmarks.
#include "bind/codec/device_tensor.h"
#include "bind/codec/digest.h"
#include "bind/python/gil.h"
#include "cuda/device_digest.h"

namespace servecore::bind {
namespace {

constexpr const char* kKernelSource =
#include "kernels.inc"
    ;

py::object device_digest(py::handle object, const py::bytes& given_secret) {
  const Secret secret = secret_from(given_secret);
  Tensor tensor;
  if (!view_device_tensor(object.ptr(), tensor) || tensor.data_view().size() <= kInlineBytes) {
    throw py::value_error("expected a device tensor of over 1 KiB");
  }
  return as_int(without_gil([&] {
    return cuda::digest_rows(tensor.stream, tensor.data, tensor.data_view().size(), 1, secret)[0];
  }));
}

}  // namespace

void init_device(py::module_& module) {
  module.attr("CUDA_FUNCTIONS") = cuda_function_names();
  module.attr("CUDA_KERNELS") = kKernelSource;
  module.def("device_digest", &device_digest);
  py::register_local_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const cuda::Error& error) {
      PyErr_SetString(cuda_error_type, error.what());
    }
  });
  cuda_error_type =
      py::object(py::module_::import("servecore.errors").attr("CudaError")).release().ptr();
}

}  // namespace servecore::bind

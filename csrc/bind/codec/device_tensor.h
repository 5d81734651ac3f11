// Reads and allocates CUDA tensors of any library, through DLPack. What differs between libraries
// is in the Python hooks.
#pragma once

#include "bind/codec/tensor.h"
#include "bind/python/c_api.h"
#include "cuda/device.h"
#include "cuda/transfer.h"

namespace servecore::bind {

// The driver functions whose addresses Python must look up, in the order of cuda::Driver.
py::list cuda_function_names();

// Returns a device by its ordinal. Loads the driver and the kernels on first use.
cuda::Device& device_at(int ordinal);

// Returns false if the object is not a device tensor. The view is contiguous, and the CPU must not
// touch its data.
bool view_device_tensor(PyObject* object, Tensor& out);

struct NewDeviceTensor {
  py::object object;
  std::byte* data;
  cuda::Stream stream;
};

// Allocates an uninitialised tensor. Requires: `type` came from read_tensor_head.
NewDeviceTensor new_device_tensor(const ElementType& type, Extents shape);

// The stream that is now current for the library and device of a tensor from new_device_tensor().
cuda::Stream current_stream_of(const NewDeviceTensor& tensor);

}  // namespace servecore::bind

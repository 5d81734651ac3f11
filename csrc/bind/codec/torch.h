// PyTorch tensors through DLPack. Nothing links to PyTorch, and nothing here imports it.
#pragma once

#include "bind/codec/tensor.h"

namespace servecore::bind {

// True for torch.Tensor itself, and not for its subclasses.
bool is_torch_tensor(PyObject* object);

// Returns false for a CUDA tensor. Requires: is_torch_tensor(object).
bool view_torch(PyObject* object, Tensor& out);

// Throws Malformed for an unknown code, or if this process has not imported PyTorch.
std::size_t torch_element_size(std::uint8_t code);

// Requires: a type whose code passed torch_element_size.
NewTensor new_torch(const ElementType& type, Extents shape);

// Makes a tensor that shares the memory of a NumPy array of bytes. Requires: as for new_torch.
py::object torch_over(py::handle bytes, const ElementType& type, Extents shape);

}  // namespace servecore::bind

// The parts of the module that pybind11 binds, and that nothing else in C++ refers to.
#pragma once

#include "bind/python.h"

namespace servecore::bind {

void init_store(py::module_& module);
void init_batch(py::module_& module);
void init_remote(py::module_& module);
void init_codec(py::module_& module);
void init_table(py::module_& module);

}  // namespace servecore::bind

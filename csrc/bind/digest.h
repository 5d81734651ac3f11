#pragma once

#include "bind/python.h"
#include "core/digest.h"

namespace servecore::bind {

Secret secret_from(const py::bytes& given);
py::object as_int(const Digest& digest);

void init_digest(py::module_& module);

}  // namespace servecore::bind

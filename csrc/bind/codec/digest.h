#pragma once

#include "bind/python/c_api.h"
#include "core/hash/digest.h"

namespace servecore::bind {

Secret secret_from(const py::bytes& given);
py::object as_int(const Digest& digest);

}  // namespace servecore::bind

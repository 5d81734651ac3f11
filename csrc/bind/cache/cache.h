// The native base class of servecore.Cache. Its hot methods use CPython's vectorcall protocol
// directly, not pybind11: for a 1 KiB request, the call overhead is most of a hit.
#pragma once

#include "bind/cache/cache_call.h"
#include "bind/python/c_api.h"

namespace servecore::bind {

// Throws TypeError unless the object is a cache.
CacheState& cache_from(py::handle object);

}  // namespace servecore::bind

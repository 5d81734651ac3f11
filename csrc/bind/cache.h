// The native base of servecore.Cache. Its hot methods are raw vectorcalls: at 1 KiB, the cost of
// crossing from Python is most of a hit.
#pragma once

#include "bind/access.h"
#include "bind/python.h"

namespace servecore::bind {

// Throws TypeError unless the object is a cache.
CacheState& cache_from(py::handle object);

void init_cache(py::module_& module);

}  // namespace servecore::bind

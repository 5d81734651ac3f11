// The native base of servecore.Cache. Its hot methods are raw vectorcalls: at 1 KiB, the cost of
// crossing from Python is most of a hit.
#pragma once

#include "bind/cache/cache_call.h"
#include "bind/python/c_api.h"

namespace servecore::bind {

// Throws TypeError unless the object is a cache.
CacheState& cache_from(py::handle object);

}  // namespace servecore::bind

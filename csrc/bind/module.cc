// The one file that defines NumPy's table of functions; all others only refer to it.
#define SERVECORE_DEFINE_NUMPY_API

#include "bind/cache.h"
#include "bind/call_site.h"
#include "bind/device.h"
#include "bind/digest.h"
#include "bind/key.h"
#include "bind/lease.h"
#include "bind/topics.h"

PYBIND11_MODULE(_core, module) {
  using namespace servecore::bind;
  check(PyArray_ImportNumPyAPI());
  init_digest(module);
  init_codec(module);
  init_device(module);
  init_store(module);
  init_key(module);
  init_lease(module);
  init_cache(module);
  init_call_site(module);
  init_batch(module);
  init_remote(module);
  init_table(module);
}

// The entry point of servecore._core. Each init_* function adds one subject's bindings.

// This file defines NumPy's table of C API functions, and the others only refer to it. So it must
// come first in the unity build.
#define SERVECORE_DEFINE_NUMPY_API

#include "bind/python/array.h"
#include "bind/python/c_api.h"

namespace servecore::bind {

void init_threading(py::module_& module);  // python/threading.cc
void init_digest(py::module_& module);     // codec/digest.cc
void init_codec(py::module_& module);      // codec/bindings.cc
void init_device(py::module_& module);     // device/bindings.cc
void init_store(py::module_& module);      // cache/store.cc
void init_key(py::module_& module);        // cache/key.cc
void init_lease(py::module_& module);      // cache/lease.cc
void init_cache(py::module_& module);      // cache/cache.cc
void init_call_site(py::module_& module);  // cache/call_site.cc
void init_tiers(py::module_& module);      // tiers/bindings.cc
void init_batch(py::module_& module);      // rows/batch.cc
void init_snapshot(py::module_& module);   // fingerprint/snapshot.cc
void init_trace(py::module_& module);      // cache/trace.cc
void init_sparse(py::module_& module);     // sparse/bindings.cc

}  // namespace servecore::bind

// python/threading.h has the rules that make the GIL unnecessary.
PYBIND11_MODULE(_core, module, py::mod_gil_not_used()) {
  using namespace servecore::bind;
  check(PyArray_ImportNumPyAPI());
  load_coded_dtypes();
  init_threading(module);
  init_digest(module);
  init_codec(module);
  init_device(module);
  init_store(module);
  init_key(module);
  init_lease(module);
  init_cache(module);
  init_call_site(module);
  init_tiers(module);
  init_batch(module);
  init_snapshot(module);
  init_trace(module);
  init_sparse(module);
}

// A memoized function's signature, and the keys of calls to it. Binding the arguments here is what
// makes position, keyword and default give one key, without the cost of inspect.Signature.bind.
#pragma once

#include <cstdint>
#include <vector>

#include "bind/cache/cache_call.h"
#include "bind/python/c_api.h"

namespace servecore::bind {

class CallSite {
 public:
  // `spec` is a servecore.cache.signature.CallSpec. It and `cache` must outlive this.
  CallSite(py::handle cache, py::handle spec);

  [[nodiscard]] CacheState& cache() const { return *cache_; }

  // Appends whose call it is and its arguments. Requires: a tuple and a dict.
  Stamp encode(const Access& access, RequestEncoder& encoder, PyObject* args, PyObject* kwargs);

  // The response, or else the Key to store it under.
  py::object look_up(PyObject* args, PyObject* kwargs);

  std::uint64_t hits = 0;
  std::uint64_t misses = 0;

 private:
  struct Parameter {
    PyObject* name;
    PyObject* fallback;  // the default, or null
    bool by_keyword;
    bool ignored;
    bool opaque_default;  // the default cannot be encoded, so the key just says that it was used
  };

  // Fills `values` in the order of the parameters. Returns false if the call does not fit them.
  bool match(PyObject* args, PyObject* kwargs, PyObject** values, py::object& extra_kwargs) const;
  void encode_matched(RequestEncoder& encoder, PyObject* args, PyObject* const* values,
                      py::handle extra_kwargs) const;
  Stamp encode_owner(const Access& access, RequestEncoder& encoder, PyObject* instance);

  // Python objects are borrowed from the spec, which is immutable, so that the garbage collector
  // needs to be shown nothing else.
  CacheState* cache_;
  std::vector<Parameter> parameters_;
  Py_ssize_t positional_;
  PyObject* args_name_;    // of *args, or None
  PyObject* kwargs_name_;  // of **kwargs, or None
  PyObject* ignore_;
  PyObject* model_;
  PyObject* version_;
  PyObject* identity_;
  PyObject* instance_token_;  // a function, or None
  PyObject* key_function_;    // or None
  bool is_method_;
  bool lend_;
  KeyPrefix prefix_;
};

// Throws TypeError unless the object is an initialised call site.
CallSite& call_site_from(py::handle object);

}  // namespace servecore::bind

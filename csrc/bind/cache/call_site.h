// Turns calls to one memoized function into keys, and looks them up. Arguments are matched to
// parameters here, so a value gives the same key whether it is passed by position, by keyword or as
// a default. inspect.Signature.bind would do the same, but too slowly.
#pragma once

#include <cstdint>
#include <vector>

#include "bind/cache/cache_call.h"
#include "bind/python/c_api.h"

namespace servecore::bind {

class CallSite {
 public:
  // `spec` is the Python CallSpec that describes the function. It and `cache` must outlive this
  // object.
  CallSite(py::handle cache, py::handle spec);

  [[nodiscard]] CacheState& cache() const { return *cache_; }

  // Encodes the call: the model, version, function and instance, then the arguments. Requires:
  // `args` is a tuple and `kwargs` a dict.
  Stamp encode(const CacheCall& call, RequestEncoder& encoder, PyObject* args, PyObject* kwargs);

  // Returns the response on a hit. On a miss, returns the Key to store the response under.
  py::object look_up(PyObject* args, PyObject* kwargs);

  // The digest of a call, which an invalidation does not change. Looks nothing up.
  Digest digest(PyObject* args, PyObject* kwargs);

  struct Counts {
    std::int64_t hits = 0;
    std::int64_t misses = 0;
  };

  // A negative amount takes back what was counted.
  void count(Counts added) {
    ThreadState& thread = threads_.local();
    if (added.hits != 0) thread.hits += added.hits;
    if (added.misses != 0) thread.misses += added.misses;
  }
  void count_as_hits(std::int64_t misses);  // because a tier had the responses
  Counts counts();
  void reset_counts();

  SharingDetector sharing;

 private:
  struct ThreadState {
    Count hits = 0;
    Count misses = 0;
    KeyPrefix prefix;
  };

  struct Parameter {
    PyObject* name;
    PyObject* fallback;  // the default, or null
    bool by_keyword;
    bool ignored;
    bool opaque_default;  // the default is not encodable; the key notes only its use
  };

  // Fills `values` in the order of the parameters. Returns false if the call does not fit them.
  bool match(PyObject* args, PyObject* kwargs, PyObject** values, py::object& extra_kwargs) const;
  void encode_matched(RequestEncoder& encoder, PyObject* args, PyObject* const* values,
                      py::handle extra_kwargs) const;
  Stamp encode_owner(const CacheCall& call, RequestEncoder& encoder, PyObject* instance);

  // The Python objects are borrowed from the spec, which is immutable. The garbage collector
  // therefore needs to traverse only the spec and the cache.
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
  bool encodes_args_;
  bool encodes_kwargs_;
  PerThread<ThreadState> threads_;
};

// Throws TypeError unless the object is an initialised call site.
CallSite& call_site_from(py::handle object);

}  // namespace servecore::bind

// Encodes the model, version and function with which every key starts, and hashes them to NameIds.
#pragma once

#include <string>

#include "bind/codec/cursor.h"
#include "bind/codec/format.h"
#include "bind/python/c_api.h"
#include "core/store.h"

namespace servecore::bind {

// These throw TypeError unless `model` is a str, and `version` is a str, an int or None.
NameId model_id(const Store& store, py::handle model);
NameId version_id(const Store& store, py::handle model, py::handle version);
void check_names(py::handle model, py::handle version);

NameId function_id(const Store& store, Bytes identity);

// Caches the encoding and stamp of the last model and version that it saw, since callers repeat
// them. Use each KeyPrefix with only one thread, one store and one function identity.
class KeyPrefix {
 public:
  // Writes the names, and returns the stamp for their current epoch.
  [[gnu::always_inline]] Stamp write(Writer& out, Store& store, PyObject* model, PyObject* version,
                                     Bytes identity = {}) {
    if (model != model_.ptr() || version != version_.ptr()) [[unlikely]] {
      set_names(store, model, version, identity);
    } else if (!store.is_latest(stamp_)) [[unlikely]] {
      stamp_ = store.stamp(stamp_.scope);
    }
    out.put(as_bytes(encoded_));
    return stamp_;
  }

 private:
  [[gnu::cold]] void set_names(Store& store, PyObject* model, PyObject* version, Bytes identity);

  py::object model_;  // a strong reference, since names are compared by address
  py::object version_;
  std::string encoded_;
  Stamp stamp_{};
};

}  // namespace servecore::bind

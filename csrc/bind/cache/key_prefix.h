// A model and version as users give them, turned into the start of a key.
#pragma once

#include <string>

#include "bind/codec/cursor.h"
#include "bind/codec/format.h"
#include "bind/python/c_api.h"
#include "core/store.h"

namespace servecore::bind {

// These throw TypeError unless a model is a str, and a version a str, an int or None.
NameId model_id(const Store& store, py::handle model);
NameId version_id(const Store& store, py::handle model, py::handle version);
void check_names(py::handle model, py::handle version);

NameId function_id(const Store& store, Bytes identity);

// Remembers the last names that it was given, since callers repeat them. Serves one store, and
// one function identity.
class KeyPrefix {
 public:
  // Writes the names, and returns the stamp for their current epoch.
  [[gnu::always_inline]] Stamp write(Writer& out, Store& store, PyObject* model, PyObject* version,
                                     Bytes identity = {}) {
    if (model != model_.ptr() || version != version_.ptr()) [[unlikely]] {
      rename(store, model, version, identity);
    } else if (!store.is_latest(stamp_)) [[unlikely]] {
      stamp_ = store.stamp(stamp_.scope);
    }
    out.put(as_bytes(encoded_));
    return stamp_;
  }

 private:
  [[gnu::cold]] void rename(Store& store, PyObject* model, PyObject* version, Bytes identity);

  py::object model_;  // held, so that its address cannot come to mean another name
  py::object version_;
  std::string encoded_;
  Stamp stamp_{};
};

}  // namespace servecore::bind

// servecore.Key: a request, hashed once. It owns the bytes that lookups compare.
#pragma once

#include <cstdint>

#include "bind/codec/cursor.h"
#include "bind/codec/format.h"
#include "bind/python/c_api.h"
#include "core/store.h"

namespace servecore::bind {

struct KeyObject {
  PyVarObject header;
  Key key;
  std::uint64_t origin;     // which store it is for
  std::uint64_t missed_ns;  // when it last missed, or zero; a put measures the cost from this
  std::byte* adopted;       // the request, if it is not just after this struct
};

// If the request is all that `frame` holds, its memory may be taken instead of copied.
py::object new_key(const Key& key, std::uint64_t origin, Writer* frame = nullptr);

// A key object whose request is encoded in place, which saves copying it.
class KeyDraft {
 public:
  explicit KeyDraft(Writer& frame);

  // Requires: a key for all that the frame holds.
  py::object finish(const Key& key, std::uint64_t origin);

 private:
  Writer* frame_;
  py::object draft_;
};

// Throws unless `object` is a key with this origin.
KeyObject& key_from(py::handle object, std::uint64_t origin);

}  // namespace servecore::bind

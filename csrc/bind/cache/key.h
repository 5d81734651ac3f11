// servecore.Key: a request, hashed once. It owns the bytes that lookups compare.
#pragma once

#include <cstdint>

#include "bind/codec/cursor.h"
#include "bind/codec/format.h"
#include "bind/python/c_api.h"
#include "core/base/atomic.h"
#include "core/base/clock.h"
#include "core/store.h"

namespace servecore::bind {

struct KeyObject {
  PyVarObject header;
  Key key;
  std::uint64_t store_id;  // the id of the store that made the key
  std::int64_t cost;       // the time of its last miss, or minus a cost that was set, or zero
  std::byte* adopted;      // malloc'd request bytes; null if they follow this struct

  // Threads may share a key, and `cost` is all that changes in it.
  void note_miss() { store(cost, static_cast<std::int64_t>(now_ns()), std::memory_order_relaxed); }
  void set_cost(std::int64_t ns) { store(cost, -ns, std::memory_order_relaxed); }

  // What computing the response cost, if a put says nothing. Zero if that is unknown.
  [[nodiscard]] std::uint64_t cost_ns() const {
    const std::int64_t noted = load(cost, std::memory_order_relaxed);
    return noted <= 0 ? -noted : now_ns() - noted;
  }
};

// Makes a servecore.Key. If `frame` holds exactly the request, the key may take over the frame's
// memory instead of copying it.
py::object new_key(const Key& key, std::uint64_t store_id, Writer* frame = nullptr);

// Allocates a servecore.Key before its request is encoded, and points `frame` at the key's storage.
// A request that fits there is never copied.
class KeyDraft {
 public:
  explicit KeyDraft(Writer& frame);

  // Requires: `key` was computed from the whole frame.
  py::object finish(const Key& key, std::uint64_t store_id);

 private:
  Writer* frame_;
  py::object draft_;
};

// Throws unless `object` is a servecore.Key that was made by this store.
KeyObject& key_from(py::handle object, std::uint64_t store_id);

}  // namespace servecore::bind

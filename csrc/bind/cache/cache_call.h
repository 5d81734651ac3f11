// The get and put paths between Python objects and the store. A CacheCall lasts for one call from
// Python, and keeps the store mapped even if another thread closes the cache meanwhile.
#pragma once

#include <array>
#include <cstdint>

#include "bind/cache/key.h"
#include "bind/cache/key_prefix.h"
#include "bind/cache/model_log.h"
#include "bind/codec/decoder.h"
#include "bind/codec/encoder.h"
#include "bind/device/reads.h"
#include "bind/device/writes.h"
#include "bind/python/c_api.h"
#include "core/base/clock.h"
#include "cuda/device_store.h"

namespace servecore::bind {

// For a repeated lookup by a caller whose miss is already counted.
inline constexpr Store::Lookup kUncounted{.count_hit = false, .count_miss = false};

// Chooses which operations to time, since reading the clock twice would add a fifth to a small hit.
// The first kAlwaysTimedCount are all timed. After that one in kPeriod is, and its time is
// multiplied by kPeriod.
class TimingSampler {
 public:
  // The factor for this operation's time, or zero if it is not to be timed.
  std::uint64_t weight() {
    if (++operations_ <= kAlwaysTimedCount) return 1;
    return operations_ % kPeriod == 0 ? kPeriod : 0;
  }

 private:
  static constexpr std::uint64_t kAlwaysTimedCount = 1024;
  static constexpr std::uint64_t kPeriod = 61;  // prime, so as not to align with a caller's loop

  std::uint64_t operations_ = 0;
};

// Guarded by the GIL.
struct CacheState {
  py::object store_owner;  // the Python Store; null before open and after close
  py::object remote;       // the remote tier, a Python object, or null
  cuda::DeviceStore* store = nullptr;
  std::uint64_t store_id = 0;
  std::uint64_t ttl_ns = 0;
  bool exact = false;
  TimingSampler lookups;
  TimingSampler inserts;
  std::array<KeyPrefix, 16> prefixes;
};

// Converts a TTL in seconds to nanoseconds, where zero means no limit. Null and None give
// `fallback`.
std::uint64_t ttl_from(PyObject* seconds, std::uint64_t fallback);

class CacheCall {
 public:
  // Throws ValueError if the cache is closed.
  explicit CacheCall(CacheState& cache)
      : cache_(&cache), store_(cache.store), owner_(cache.store_owner) {
    if (!owner_) [[unlikely]]
      throw py::value_error("the cache is closed");
  }

  [[nodiscard]] CacheState& cache() const { return *cache_; }
  [[nodiscard]] cuda::DeviceStore& store() const { return *store_; }

  [[nodiscard]] RequestEncoder new_request() const { return {*store_, cache_->exact}; }

  // The response, or null on a miss.
  py::object get(const Key& key, Store::Lookup lookup);

  // Runs `read`, which decodes the key's response. If it is unreadable, logs why and returns false.
  template <class Read>
  [[gnu::always_inline]] bool try_read(const Key& key, Read&& read) const {
    return try_decode(std::forward<Read>(read),
                      [&](const std::string& cause) { log_unreadable(*store_, key.stamp, cause); });
  }

  bool put(const KeyObject& key, PyObject* response, std::uint64_t ttl_ns);
  std::size_t put(std::span<const Insertion> insertions, Store::Lifetime lifetime);

 private:
  py::object fetch(const Key& key, Store::Lookup lookup);
  py::object read_with_device(const Pin& pin, py::handle lease);
  void write_to_remote(py::object remote, std::span<const Insertion> insertions,
                       Store::Lifetime lifetime);
  void log_oversized(std::span<const Insertion> insertions) const;
  bool insert(const Insertion& insertion, Store::Lifetime lifetime);

  template <class Operation>
  auto timed(TimingSampler& sampler, const Stamp& stamp, std::uint64_t Counters::* counter,
             Operation operation);

  CacheState* cache_;
  cuda::DeviceStore* store_;
  py::object owner_;
};

}  // namespace servecore::bind

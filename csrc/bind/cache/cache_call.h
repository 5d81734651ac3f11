// One call's use of a cache. It keeps the store mapped even if another thread closes the cache.
#pragma once

#include <array>
#include <cstdint>

#include "bind/cache/key.h"
#include "bind/cache/key_prefix.h"
#include "bind/codec/decoder.h"
#include "bind/codec/encoder.h"
#include "bind/device/reads.h"
#include "bind/device/writes.h"
#include "bind/python/c_api.h"
#include "core/base/clock.h"
#include "cuda/device_store.h"

namespace servecore::bind {

// For a second look by a caller whose miss is already counted.
inline constexpr Store::Lookup kUncounted{.count_hit = false, .count_miss = false};

// Reading the clock twice would add a fifth to a small hit. So after the first few operations
// only one in kPeriod is timed, and it stands for all of them.
class Sampler {
 public:
  // How many operations this one's time stands for; zero if it is not to be timed.
  std::uint64_t weight() {
    if (++operations_ <= kAllTimed) return 1;
    return operations_ % kPeriod == 0 ? kPeriod : 0;
  }

 private:
  static constexpr std::uint64_t kAllTimed = 1024;
  static constexpr std::uint64_t kPeriod = 61;  // prime, so as not to beat with a caller's loop

  std::uint64_t operations_ = 0;
};

// Guarded by the GIL.
struct CacheState {
  py::object store_owner;  // null until opened, and once closed
  py::object remote;       // a servecore.cache.remote.tier.Tier, or null
  cuda::DeviceStore* store = nullptr;
  std::uint64_t origin = 0;
  std::uint64_t ttl_ns = 0;
  bool exact = false;
  Sampler lookups;
  Sampler inserts;
  std::array<KeyPrefix, 16> prefixes;
};

// Seconds as nanoseconds, with zero for no limit. Null and None give `fallback`.
std::uint64_t ttl_from(PyObject* seconds, std::uint64_t fallback);

class Access {
 public:
  // Throws ValueError if the cache is closed.
  explicit Access(CacheState& cache)
      : cache_(&cache), store_(cache.store), owner_(cache.store_owner) {
    if (!owner_) [[unlikely]]
      throw py::value_error("the cache is closed");
  }

  [[nodiscard]] CacheState& cache() const { return *cache_; }
  [[nodiscard]] cuda::DeviceStore& store() const { return *store_; }

  [[nodiscard]] RequestEncoder new_request() const { return {*store_, cache_->exact}; }

  // The response, or null on a miss.
  py::object get(const Key& key, Store::Lookup lookup);

  bool put(const KeyObject& key, PyObject* response, std::uint64_t ttl_ns);
  std::size_t put(std::span<const Insertion> insertions, Store::Lifetime lifetime);

 private:
  py::object fetch(const Key& key, Store::Lookup lookup);
  py::object read_with_device(const Pin& pin, py::handle lease);
  void offer(py::object remote, std::span<const Insertion> insertions, Store::Lifetime lifetime);
  bool insert(const Insertion& insertion, Store::Lifetime lifetime);

  template <class Operation>
  auto timed(Sampler& sampler, const Stamp& stamp, std::uint64_t Counters::* counter,
             Operation operation);

  CacheState* cache_;
  cuda::DeviceStore* store_;
  py::object owner_;
};

}  // namespace servecore::bind

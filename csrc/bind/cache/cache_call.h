// The get and put paths between Python objects and the store. A CacheCall lasts for one call from
// Python, and keeps the store mapped even if another thread closes the cache meanwhile.
#pragma once

#include <cstdint>

#include "bind/cache/cache_state.h"
#include "bind/cache/key.h"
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

// Converts a TTL in seconds to nanoseconds, where zero means no limit. Null and None give
// `fallback`.
std::uint64_t ttl_from(PyObject* seconds, std::uint64_t fallback);

class CacheCall {
 public:
  // Throws ValueError if the cache is closed.
  explicit CacheCall(CacheState& cache) : cache_(&cache), thread_(cache.enter()) {
    if (thread_ == nullptr) [[unlikely]]
      throw py::value_error("the cache is closed");
    store_ = cache.store;
  }
  ~CacheCall() { cache_->leave(*thread_); }
  CacheCall(const CacheCall&) = delete;
  CacheCall& operator=(const CacheCall&) = delete;

  [[nodiscard]] CacheState& cache() const { return *cache_; }
  [[nodiscard]] cuda::DeviceStore& store() const { return *store_; }

  // Requires: the thread that started the call. So does get().
  [[nodiscard]] std::span<KeyPrefix> prefixes() const { return thread_->prefixes; }

  [[nodiscard]] RequestEncoder new_request() const { return {*store_, cache_->exact}; }

  // The response, or null on a miss.
  py::object get(const Key& key, Store::Lookup lookup);

  // Runs `read`, which decodes the key's response. If it is unreadable, logs why and returns false.
  template <class Read>
  [[gnu::always_inline]] bool try_read(const Key& key, Read&& read) const {
    return try_decode(std::forward<Read>(read),
                      [&](const std::string& cause) { log_unreadable(*store_, key.stamp, cause); });
  }

  bool put(const KeyObject& key, PyObject* response, std::uint64_t ttl_ns, PyObject* cost);
  std::size_t put(std::span<const Insertion> insertions, Store::Lifetime lifetime);

 private:
  py::object fetch(const Key& key, Store::Lookup lookup);
  py::object read_with_device(const Pin& pin, py::handle lease);
  bool write_to_tiers(py::handle tiers, std::span<const Insertion> insertions,
                      Store::Lifetime lifetime);
  void log_oversized(std::span<const Insertion> insertions) const;
  bool insert(const Insertion& insertion, Store::Lifetime lifetime);

  template <class Operation>
  auto timed(TimingSampler& sampler, const Stamp& stamp, std::uint64_t Counters::* counter,
             Operation operation);

  CacheState* cache_;
  CacheState::ThreadState* thread_;
  cuda::DeviceStore* store_;
};

}  // namespace servecore::bind
